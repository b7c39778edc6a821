"""The dense matrix product."""

from .driver import finish, is_too_small_to_narrow, multiply

__all__ = ["finish", "is_too_small_to_narrow", "multiply"]
