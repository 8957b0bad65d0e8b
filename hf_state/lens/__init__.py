"""LexFrame, the lenses that it is compared with, and their page."""
