"""The native stack, its named architectures and their place in transformers."""
