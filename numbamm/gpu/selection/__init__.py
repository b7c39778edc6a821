"""Exact top-k by radix selection, and the dense passes of gradient compression."""
