"""Mimi, the audio codec that Moshi hears and speaks through."""

from .model import Mimi
from .stream import MimiStream

__all__ = ["Mimi", "MimiStream"]
