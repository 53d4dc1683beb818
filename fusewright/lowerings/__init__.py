"""Providers per device, whether a fusion pays, and how a kernel enters Inductor's output."""
