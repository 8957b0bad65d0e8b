"""Speed and memory beside peers. `python -m benchmarks` prints what docs/results.md sums up."""
