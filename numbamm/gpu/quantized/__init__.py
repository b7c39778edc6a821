"""Kernels on quantized weights, generated from each format's `Layout`."""
