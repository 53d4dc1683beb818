"""Measures fusewright against eager PyTorch, stock Inductor and the memory floor: `python -m benchmarks --help`."""
