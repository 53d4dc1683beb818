"""The clocks and the profile that `compare` and the benchmarks share."""
