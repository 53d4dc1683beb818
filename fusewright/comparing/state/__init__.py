"""Saves what a call can change, and puts it back."""
