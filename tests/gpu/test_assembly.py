"""What ptxas makes of every kernel: the machine code that users get, read with nvdisasm."""

import importlib
import pkgutil
import re
import subprocess

import numpy as np
import pytest

import numbamm.gpu
from numbamm.gpu import compiler
from numbamm.gpu.kernel import FAMILIES, Kernel, Program
from numbamm.gpu.simt import Floats, Int32, Var, constant, loop, thread_index

for module in pkgutil.walk_packages(numbamm.gpu.__path__, "numbamm.gpu."):
    importlib.import_module(module.name)

KERNELS = [kernel for family in FAMILIES for kernel in family.examples()]
CAPABILITIES = (8, 0), (9, 0)
LEAST_SHARED_MEMORY = 99 << 10  # for a block, on sm_86 and sm_89
INSTRUCTION = re.compile(r"^\s+/\*[0-9a-f]+\*/\s+(?:@\S+\s+)?([\w.]+)", re.MULTILINE)
FLOAT64 = re.compile(r"^D(ADD|MUL|FMA|SETP|MMA)|F64")


def assembled(kernels, capability, folder):
    """Each kernel's instructions. They share a file, since nvdisasm is slow to start."""
    from cuda.bindings import nvjitlink
    from cuda.pathfinder import find_nvidia_binary_utility

    linker = nvjitlink.create(1, ["-arch=sm_{}{}".format(*capability)])
    for number, kernel in enumerate(kernels):
        ptx = compiler.to_ptx(kernel, capability)
        text = ptx.text.replace(ptx.entry, f"kernel_{number}").encode()
        nvjitlink.add_data(linker, nvjitlink.InputType.PTX, text, len(text), kernel.name)
    nvjitlink.complete(linker)
    cubin = bytearray(nvjitlink.get_linked_cubin_size(linker))
    nvjitlink.get_linked_cubin(linker, cubin)
    nvjitlink.destroy(linker)
    (path := folder / "kernels.cubin").write_bytes(cubin)
    command = find_nvidia_binary_utility("nvdisasm"), "--print-code", "--no-dataflow", path
    listing = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    _, *sections = re.split(r"^\.text\.(\S+):", listing, flags=re.MULTILINE)
    code = dict(zip(sections[::2], sections[1::2], strict=True))
    return {k: set(INSTRUCTION.findall(code[f"kernel_{n}"])) for n, k in enumerate(kernels)}


def flaws(kernel, capability, used):
    assert "EXIT" in used
    ptx = compiler.to_ptx(kernel, capability)
    found = [f"no {name}" for name in kernel.instructions if not any(name in i for i in used)]
    if any(name.startswith(("LDL", "STL")) for name in used) or ".local" in ptx.text:
        found.append("spills or a stack")
    means_float64 = "float64" in kernel.name or any(map(FLOAT64.search, kernel.instructions))
    if any(map(FLOAT64.search, used)) and not means_float64:
        found.append("stray float64")
    if ptx.shared_bytes > LEAST_SHARED_MEMORY and "128x256" not in kernel.name:  # only if it fits
        found.append("too much shared memory")
    return found


@pytest.fixture(scope="module", params=CAPABILITIES, ids="sm_{0[0]}{0[1]}".format)
def capability(request):
    return request.param


@pytest.fixture(scope="module")
def instructions(capability, request, tmp_path_factory):
    """Of the kernels whose tests were selected."""
    tests = (
        item
        for item in request.session.items
        if getattr(item, "function", None) is test_machine_code
    )
    kernels = [*dict.fromkeys(test.callspec.params["kernel"] for test in tests)]
    return assembled(kernels, capability, tmp_path_factory.mktemp("cubin"))


@pytest.mark.slow
@pytest.mark.parametrize("kernel", KERNELS, ids=repr)
def test_machine_code(kernel, capability, instructions):
    assert flaws(kernel, capability, instructions[kernel]) == []


def test_every_family_has_examples():
    assert all(list(family.examples()) for family in FAMILIES)


def test_flaws_are_found(tmp_path):
    def body(x: Floats, count: Int32):
        sums = [Var(constant(0, np.float64)) for _ in range(24)]
        for step in loop(count):
            for place, total in enumerate(sums):
                total.value += x[step + thread_index() + place].to(np.float64)
        for place, total in enumerate(sums):
            x[place] = total.value

    crowded = Kernel("crowded", Program(body, threads=1024, resident=2), ("HMMA", "LDG"))
    used = assembled([crowded], (8, 0), tmp_path)[crowded]
    assert flaws(crowded, (8, 0), used) == ["no HMMA", "spills or a stack", "stray float64"]
