"""Publishing on the Hub: what is uploaded with a model, an adapter or a lens, and its card."""
