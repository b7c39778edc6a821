"""Kyutai's speech models: Moshi, Hibiki and STT, and their codec, Mimi."""

from .config import GenerateConfig
from .lm import MoshiLm
from .mimi import Mimi, MimiStream
from .sampling import LogitsProcessor
from .state import MoshiGenState

__all__ = ["GenerateConfig", "LogitsProcessor", "Mimi", "MimiStream", "MoshiGenState", "MoshiLm"]
