"""Kyutai's speech models: Moshi, Hibiki and STT."""

from .config import GenerateConfig
from .lm import MoshiLm
from .sampling import LogitsProcessor
from .state import MoshiGenState

__all__ = ["GenerateConfig", "LogitsProcessor", "MoshiGenState", "MoshiLm"]
