"""From a kernel to PTX and then to machine code, through the disk cache. Neither needs a GPU.

This is the only module that uses private names of Numba and numba-cuda for the GPU.
"""

import contextlib
import functools
import logging
import re
import time
import warnings
from collections.abc import Callable, Iterator
from importlib import metadata
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numba.core.compiler_lock import global_compiler_lock

from ..codegen.cache import Cache
from .kernel import Kernel
from .simt import Value, pointer_at
from .simt.frame import kernel_frame

Capability: TypeAlias = tuple[int, int]

_TOOLS = "numba-cuda", "nvidia-nvvm", "nvidia-nvjitlink"
_TOOLS_FOR_CUDA_12 = "nvidia-cuda-nvcc-cu12", "nvidia-nvjitlink-cu12"
_NEWEST_PTX = 9, 0  # later chips compile this PTX too, and their NVVM reads another dialect
_cache = Cache("gpu", ".gpu", None)
_log = logging.getLogger("numbamm")


class Ptx(NamedTuple):
    text: str
    entry: str
    shared_bytes: int


@functools.cache
def to_ptx(kernel: Kernel, capability: Capability) -> Ptx:
    capability = min(capability, _NEWEST_PTX)
    text = cached(f"{kernel} {capability} ptx", lambda: _compile(kernel, capability)).decode()
    # Numba's name for it changes from one process to the next, and says nothing to a profiler.
    (mangled,) = re.findall(r"\.entry (\w+)", text)
    entry = re.sub(r"[^A-Za-z0-9]+", "_", f"nmm {kernel}")
    return Ptx(text.replace(mangled, entry), entry, int(text.rpartition(" ")[2]))


def to_cubin(kernel: Kernel, capability: Capability) -> bytes:
    return cached(
        f"{kernel} {capability} cubin", lambda: _link(to_ptx(kernel, capability), capability)
    )


def cached(name: str, make: Callable[[], bytes]) -> bytes:
    """What `make` gives, from the disk if this version of the kernels has asked before."""
    with global_compiler_lock:
        key = f"{name} {_tool_versions()}"
        if (code := _cache.read(key)) is None:
            start = time.perf_counter()
            code = make()
            _log.debug("compiled %s in %.2f s", name, time.perf_counter() - start)
            _cache.write(key, code)
        return code


@functools.cache
def _tool_versions() -> list[str]:
    names = *_TOOLS, *_TOOLS_FOR_CUDA_12
    return [found.version for name in names for found in metadata.distributions(name=name)]


@contextlib.contextmanager
def _despite_new_numpy() -> Iterator[None]:
    """numba-cuda 0.30 uses a name that NumPy 2.5 removed, and a form that it deprecates."""
    is_missing = not hasattr(np, "row_stack")
    if is_missing:
        vars(np)["row_stack"] = lambda arrays: np.vstack(arrays)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", category=DeprecationWarning, module="numba")
            yield
    finally:
        if is_missing:
            del vars(np)["row_stack"]


@_despite_new_numpy()
def _compile(kernel: Kernel, capability: Capability) -> bytes:
    """The PTX of a `@cuda.jit` kernel that runs the program, ending in its shared memory's size."""
    from numba import cuda, from_dtype, types
    from numba.cuda.compiler import _compile_pyfunc_with_fixup
    from numba.cuda.cudadrv import nvvm
    from numba.cuda.extending import intrinsic

    _, threads, resident = kernel.program
    frames = []

    def emit(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        with kernel_frame(builder, threads) as frame:
            given = []
            for place, (is_pointer, dtype) in enumerate(kernel.parameters):
                value = builder.extract_value(arguments[0], place)
                given.append(
                    pointer_at(Value(value, np.int64), dtype) if is_pointer else Value(value, dtype)
                )
            kernel.emit(*given)
        frames.append(frame)
        return context.get_dummy_value()

    @intrinsic
    def run_program(_context: Any, arguments: Any) -> Any:
        return types.void(arguments), emit

    @cuda.jit
    def entry(arguments: Any) -> None:
        run_program(arguments)

    kinds = [types.int64 if p.is_pointer else from_dtype(p.dtype) for p in kernel.parameters]
    library, _ = _compile_pyfunc_with_fixup(
        entry.py_func,
        (types.Tuple(kinds),),
        debug=False,
        opt=True,
        device=False,
        cc=capability,
        abi="numba",
        launch_bounds=(threads, resident),
    )
    # `compile_ptx` is these two steps, but lets NVVM fuse roundings that `dequantize` must keep.
    text = nvvm.compile_ir(library.llvm_strs, arch="compute_{}{}".format(*capability), opt=3, fma=0)
    return bytes(text).strip(b"\0") + b"\n// Bytes of shared memory: %d" % frames[0].shared_bytes


def _link(ptx: Ptx, capability: Capability) -> bytes:
    from cuda.bindings import nvjitlink

    text, linker = ptx.text.encode(), nvjitlink.create(1, ["-arch=sm_{}{}".format(*capability)])
    try:
        nvjitlink.add_data(linker, nvjitlink.InputType.PTX, text, len(text), ptx.entry)
        nvjitlink.complete(linker)
        cubin = bytearray(nvjitlink.get_linked_cubin_size(linker))
        nvjitlink.get_linked_cubin(linker, cubin)
    except nvjitlink.nvJitLinkError as error:
        log = bytearray(nvjitlink.get_error_log_size(linker))
        nvjitlink.get_error_log(linker, log)
        error.add_note(
            f"while assembling {ptx.entry}: {log.decode(errors='replace').strip(chr(0))}"
        )
        raise
    finally:
        nvjitlink.destroy(linker)
    return bytes(cubin)
