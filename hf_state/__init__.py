"""Recurrent state that lasts, for Hugging Face models."""
