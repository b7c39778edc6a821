import io
import struct
import tracemalloc
import zipfile

import numpy as np
import pytest
from safetensors.numpy import save_file

import numbamm as nmm
from numbamm.io.importance import Importance

from .writers import write_gguf

VECTORS = {"w": np.arange(4, dtype="f4"), "experts": np.arange(8, dtype="f4").reshape(2, 4)}


def write_old_imatrix(path, vectors):
    data = struct.pack("<i", len(vectors))
    for name, values in vectors.items():
        data += struct.pack(f"<i{len(name)}sii", len(name), name.encode(), 10, values.size)
        data += values.tobytes()
    path.write_bytes(data + struct.pack("<ii4s", 10, 4, b"wiki"))


def write_imatrix(path, vectors):
    tensors = {}
    for name, values in vectors.items():
        tensors[f"{name}.in_sum2"] = sums = np.atleast_2d(values)
        tensors[f"{name}.counts"] = np.full((len(sums), 1), 10, "f4")
    write_gguf(path, tensors, lambda writer: writer.add_type("imatrix"))


def write_npz(path, vectors, save=np.savez):
    with path.open("wb") as file:
        save(file, **{name: np.asfortranarray(values) for name, values in vectors.items()})


WRITERS = {
    "old imatrix": write_old_imatrix,
    "imatrix": write_imatrix,
    "npz": write_npz,
    "compressed npz": lambda path, vectors: write_npz(path, vectors, np.savez_compressed),
    "safetensors": lambda path, vectors: save_file(vectors, path),
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "imatrix.dat"


@pytest.mark.parametrize("kind", WRITERS)
def test_each_kind_is_known_by_its_contents(path, kind):
    WRITERS[kind](path, VECTORS)
    importance = Importance(path)
    assert "absent" not in importance
    for name, shape in ("w", (9, 4)), ("w", (2, 9, 4)), ("experts", (2, 9, 4)):
        assert importance.for_tensor(name, shape).tolist() == VECTORS[name].tolist()
    with pytest.raises(nmm.FormatError, match=r"takes \(4,\)"):
        importance.for_tensor("experts", (9, 4))


@pytest.mark.parametrize("value", [np.nan, np.inf, -1.0, 1j, "a", None])
def test_bad_values(path, value):
    write_npz(path, {"w": np.full(4, value)})
    with pytest.raises(nmm.FormatError, match="'w"):
        Importance(path).for_tensor("w", (1, 4))


@pytest.mark.parametrize("brace", [b"}", b"("])
def test_a_huge_or_broken_claim_allocates_nothing(path, brace):
    header = io.BytesIO()
    claim = {"descr": "<f4", "fortran_order": False, "shape": (2**30,)}
    np.lib.format.write_array_header_1_0(header, claim)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("w.npy", header.getvalue().replace(b"}", brace))
    tracemalloc.start()
    try:
        with pytest.raises(nmm.FormatError, match="can't be read"):
            Importance(path).for_tensor("w", (1, 4))
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("kind", ["old imatrix", "npz", "compressed npz"])
def test_fuzz(path, rng, kind):
    WRITERS[kind](path, VECTORS)
    sound, refused = path.read_bytes(), 0
    cases = [sound[:size] for size in range(len(sound))]
    for at in rng.integers(len(sound), size=1000):
        cases.append(sound[:at] + rng.bytes(1) + sound[at + 1 :])
    for data in cases:
        path.unlink()
        path.write_bytes(data)
        try:
            if "w" in (importance := Importance(path)):
                assert importance.for_tensor("w", (1, 4)).shape == (4,)
        except nmm.FormatError:
            refused += 1
    assert 0 < refused < len(cases)
