"""Model files. `folder` and `hub` supply them, and `gguf` and `safetensors` read them."""

from .checkpoint import Checkpoint
from .loading import load
from .saving import save

__all__ = ["Checkpoint", "load", "save"]
