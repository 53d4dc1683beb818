"""Attention of a few query tokens to a cache, in every form that reaches the pass."""
