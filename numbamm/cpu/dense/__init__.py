"""Dense matrix products: one loop nest (`driver`) that calls small routines, chosen by a plan."""

from .arithmetic import is_supported
from .backward import plan_backward
from .linear import PackedMatrix, pack, plan_packed
from .matmul import plan_matmul

__all__ = ["PackedMatrix", "is_supported", "pack", "plan_backward", "plan_matmul", "plan_packed"]
