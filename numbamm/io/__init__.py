"""Model files. `folder` and `hub` supply them, and `gguf` and `safetensors` read them."""

from .checkpoint import Checkpoint
from .loading import load

__all__ = ["Checkpoint", "load"]
