"""Ways to train a state that lasts, on transformers' Trainer."""
