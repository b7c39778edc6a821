"""The kernels of a decoder's step, other than its products."""
