"""Sequence mixers: plain torch modules that carry their own state."""
