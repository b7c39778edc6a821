"""The dense matrix product."""
