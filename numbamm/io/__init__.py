"""Model files. `folder` and `hub` supply them, and each container has a reader and a writer."""

from .checkpoint import Checkpoint
from .loading import load
from .saving import save

__all__ = ["Checkpoint", "load", "save"]
