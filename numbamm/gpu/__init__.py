"""The GPU backend. Importing it loads neither CuPy nor numba-cuda."""
