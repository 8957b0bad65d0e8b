"""What `hf-state` runs: short programs that combine the library's parts."""
