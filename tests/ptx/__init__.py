"""An interpreter of PTX, so that the GPU kernels' real code runs where there is no GPU.

Semantics follow NVIDIA's PTX manual. It models no timing, tensor cores' own rounding, nor the
error of the approximate instructions, and it can't see what ptxas does to the code.
"""

from .errors import Fault, Unsupported
from .machine import Machine

__all__ = ["Fault", "Machine", "Unsupported"]
