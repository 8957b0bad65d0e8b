"""Grafts, and the composite model that runs a pretrained decoder with them."""
