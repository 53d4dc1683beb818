"""Kernels, the plans that launch them, and their tuning tables. Knows nothing of FX."""
