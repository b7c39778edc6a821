"""Exact top-k selection, and the passes over gradients that surround it."""
