"""Checking a graph on a provider against the NumPy reference."""
