"""Finite-state machines: their files, and reading one from a model's weights."""
