"""What this installation is made of."""

import platform
from importlib import metadata
from pathlib import Path

from .._version import __version__
from ..codegen import cache
from ..device.host import CPU_NAME, isa
from .gpu import describe_gpus
from .threads import get_num_threads

_PACKAGES = "numba", "llvmlite", "numpy", "ml_dtypes"


def show_config() -> None:
    """Print the versions, the instruction set in use, the threads, the kernel cache and GPUs.

    Examples
    --------
    >>> import numbamm as nmm
    >>> nmm.show_config()  # doctest: +ELLIPSIS
    numbamm ...
    instruction set ...
    """
    lines = {
        "numbamm": __version__,
        "python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        **{name: metadata.version(name) for name in _PACKAGES},
        "instruction set": f"{isa.name} (compiling for {CPU_NAME})",
        "threads": get_num_threads(),
        "kernel cache": _describe_cache(cache.folder()),
        "gpu": describe_gpus(),
    }
    for name, value in lines.items():
        print(f"{name:<17}{value}")


def _describe_cache(folder: Path | None) -> str:
    if folder is None:
        return "none: set NUMBAMM_CACHE_DIR"
    if not cache.is_writable():
        return f"{folder} (not writable, so new kernels are compiled in each process)"
    return str(folder)
