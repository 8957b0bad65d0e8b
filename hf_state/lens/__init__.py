"""LexFrame, and the lenses that it is compared with."""
