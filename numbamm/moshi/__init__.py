"""Kyutai's speech models: Moshi, Hibiki and STT, and their codec, Mimi."""

from ..nn.sampling import LogitsProcessor
from .config import GenerateConfig
from .lm import MoshiLm
from .mimi import Mimi, MimiStream
from .state import MoshiGenState, step_many
from .transcription import transcribe
from .words import Word

__all__ = [
    "GenerateConfig",
    "LogitsProcessor",
    "Mimi",
    "MimiStream",
    "MoshiGenState",
    "MoshiLm",
    "Word",
    "step_many",
    "transcribe",
]
