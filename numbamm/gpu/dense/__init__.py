"""The dense matrix product."""

from .driver import finish, multiply

__all__ = ["finish", "multiply"]
