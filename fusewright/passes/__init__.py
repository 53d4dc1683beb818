"""Recognises chains in an FX graph, merges neighbours, and rewrites them. Knows no device."""
