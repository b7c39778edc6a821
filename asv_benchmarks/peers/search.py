"""`qmatmul_top_k` beside faiss's flat indexes, on sentence embeddings.

The first run embeds 51,000 lines of prose from Python's, NumPy's and torch's sources, which takes
minutes. They are kept in the user's cache folder.
"""

import re
import sysconfig
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import faiss
import numpy as np
import platformdirs
from numpy.typing import NDArray

import numbamm as nmm

from .timing import print_table, race

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
ROWS, QUERIES, K = 50_000, 1000, 10
BATCHES = 1, 1000
# Each of our formats, and the scalar quantizer of faiss that is nearest in size.
PAIRS = {"q8_0": "QT_8bit", "q4_0": "QT_4bit"}
_PROSE = re.compile(r"^[ #]*([A-Za-z][a-z]*(?:,? [A-Za-z]+){5,14}[.,]?)$", re.MULTILINE)


def _lines() -> list[str]:
    import torch

    packages = (Path(package.__file__).parent for package in (np, torch))
    paths = [*Path(sysconfig.get_path("stdlib")).glob("**/*.py")]
    paths = [path for path in paths if "site-packages" not in path.parts]
    paths += [path for folder in packages for path in folder.glob("**/*.py")]
    lines = sorted({m for p in paths for m in _PROSE.findall(p.read_text("utf-8", "replace"))})
    return np.random.default_rng(0).permutation(np.array(lines, object))[: ROWS + QUERIES].tolist()


def embeddings() -> NDArray[np.float32]:
    path = platformdirs.user_cache_path("numbamm-benchmarks", ensure_exists=True) / "minilm.npy"
    if not path.exists():
        import torch
        from transformers import AutoModel, AutoTokenizer

        model = AutoModel.from_pretrained(MODEL, dtype=torch.bfloat16)
        tokens = AutoTokenizer.from_pretrained(MODEL)(_lines()).input_ids
        lengths, vectors = np.array([*map(len, tokens)]), torch.empty(len(tokens), 384)
        with torch.no_grad():
            for length in np.unique(lengths):
                for batch in torch.from_numpy(np.flatnonzero(lengths == length)).split(64):
                    states = model(torch.tensor([tokens[line] for line in batch])).last_hidden_state
                    vectors[batch] = states.float().mean(1)
        np.save(path, torch.nn.functional.normalize(vectors).numpy())
    return np.load(path)[: ROWS + QUERIES]


def _rows() -> Iterator[tuple[object, ...]]:
    queries, vectors = np.split(embeddings(), [QUERIES])
    width, metric = vectors.shape[1], faiss.METRIC_INNER_PRODUCT
    indexes = {"faiss `IndexFlatIP`": faiss.IndexFlatIP(width)}
    for kind in PAIRS.values():
        quantizer = getattr(faiss.ScalarQuantizer, kind)
        indexes[f"faiss `{kind}`"] = faiss.IndexScalarQuantizer(width, quantizer, metric)
    searches, sizes = {}, {}
    for name, index in indexes.items():
        index.train(vectors)
        index.add(vectors)
        searches[name], sizes[name] = partial(index.search, k=K), index.code_size * index.ntotal
    for format in PAIRS:
        q = nmm.quantize(vectors, format)
        searches[f"numbamm {format}"] = lambda x, q=q: nmm.qmatmul_top_k(x, q, K)
        sizes[f"numbamm {format}"] = q.nbytes
    found = {name: search(queries)[1] for name, search in searches.items()}
    times = [
        race(
            {name: partial(search, queries[:batch]) for name, search in searches.items()},
            rounds=rounds,
        )
        for batch, rounds in zip(BATCHES, (3, 2), strict=True)
    ]
    truth = found["faiss `IndexFlatIP`"]
    for name, indices in found.items():
        recall = (indices[:, :, None] == truth[:, None, :]).any(2).mean()
        yield (
            name,
            f"{sizes[name] / 1e6:.0f}",
            f"{recall:.3f}",
            *(f"{t[name] * 1e3:.2f}" for t in times),
        )


def report() -> None:
    print(f"{len(embeddings()) - QUERIES} rows")
    batches = (f"{batch} queries, ms" for batch in BATCHES)
    print_table(["index", "MB", f"recall at {K}", *batches], _rows())
