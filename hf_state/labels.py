"""What stands in a row of labels where there is none."""

# torch's `ignore_index`, which transformers and datasets follow.
IGNORED = -100
