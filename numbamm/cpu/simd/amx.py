"""x86 with AMX: Intel Xeon from Sapphire Rapids, under Linux."""

import ctypes
import sys
from typing import TYPE_CHECKING

import numpy as np
from llvmlite import ir

from ...codegen.values import Value, builder, constant, table_address
from .avx512_vbmi import Avx512Vbmi
from .matrix_unit import Kind, MatrixUnit

if TYPE_CHECKING:
    from .memory import Pointer

_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA = 158, 0x1023, 18
_PRODUCTS = {"int8": "tdpbssd", "bfloat16": "tdpbf16ps"}


def _assemble(text: str, *operands: ir.Value) -> None:
    signature = ir.FunctionType(ir.VoidType(), [operand.type for operand in operands])
    builder().asm(signature, text, "r," * len(operands) + "~{memory}", operands, True)


def _stride(stride: Value | int) -> ir.Value:
    return (constant(0, np.intp) + stride).ir


class _AmxUnit(MatrixUnit):
    """Registers are named in inline assembly, so LLVM needs to know nothing of them."""

    def zero(self, register: int) -> None:
        _assemble(f"tilezero %tmm{register}")

    def load(self, register: int, source: "Pointer", stride: Value | int) -> None:
        _assemble(f"tileloadd ($0,$1,1), %tmm{register}", source.ir, _stride(stride))

    def store(self, register: int, out: "Pointer", stride: Value | int) -> None:
        _assemble(f"tilestored %tmm{register}, ($0,$1,1)", out.ir, _stride(stride))

    def _multiply(self, total: int, left: int, right: int, kind: Kind) -> None:
        _assemble(f"{_PRODUCTS[kind]} %tmm{right}, %tmm{left}, %tmm{total}")

    def _make_room(self) -> list["Pointer"]:
        return []

    def open(self) -> None:
        """The configuration belongs to the thread, where other libraries change it too."""
        config = np.zeros(64, np.uint8)
        config[0] = 1  # the palette
        for register, (rows, size) in enumerate(self.shapes):
            config[16 + 2 * register], config[48 + register] = size, rows
        _assemble("ldtilecfg ($0)", table_address(config))

    def close(self) -> None:
        _assemble("tilerelease")


class Amx(Avx512Vbmi):
    name = "amx"
    features = (*Avx512Vbmi.features, "amx-tile", "amx-int8", "amx-bf16")
    shapes = Avx512Vbmi.shapes._replace(expanded_bytes=36 << 10)
    matrix_unit = _AmxUnit
    by_default = False  # its tiles have been checked only by emulation

    def enable(self) -> None:
        if sys.platform != "linux" or ctypes.CDLL(None).syscall(
            _ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA
        ):
            raise ValueError("NUMBAMM_ISA is 'amx', but this system doesn't let a process use it")
