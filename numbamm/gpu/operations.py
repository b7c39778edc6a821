"""`Device` on a GPU."""

from typing import Self

from .context import Context


class GpuDevice:
    def __init__(self, context: Context) -> None:
        self.context, self.id = context, context.device.id

    def __enter__(self) -> Self:
        self.context.__enter__()
        return self

    def __exit__(self, *error: object) -> None:
        self.context.__exit__()
