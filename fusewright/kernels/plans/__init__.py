"""Turns a call to an op into launches of the Triton kernels: grid, tile and strides."""
