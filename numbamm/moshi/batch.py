"""A step of many conversations in one pass over the weights."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._arrays import FLOAT32
from .._checks import integer_within
from .._integers import round_up
from ..device.protocol import Buffer, Matrix, Step
from ..nn.decoder import Buffers, Cache, Pass, Projection
from ..nn.sampling import LogitsProcessor
from .architecture import Architecture
from .weights import Slice, Weights

_ALIGNMENT = 256  # bytes, as a GPU's kernels expect of a buffer


class Kind(NamedTuple):
    """What conversations must have in common to share a pass."""

    streams: int  # of audio that the model hears, its own included
    slices: int
    cache_dtype: np.dtype[Any]
    is_guided: bool


class Request(NamedTuple):
    """One conversation's step. It can be made again, since it changes only its own position."""

    caches: Sequence[Cache]  # under the condition, and under the negative one if it is guided
    position: int
    tokens: Sequence[int]  # the text, and then each stream's code
    conditions: NDArray[np.float32]
    guidance: float
    text_sampler: LogitsProcessor
    audio_sampler: LogitsProcessor
    history: Sequence[int]
    pad_token: int
    forced: int | None

    @property
    def needs_python(self) -> bool:
        """Whether its tokens must be drawn between the passes, by the samplers' own method."""
        return not (self.text_sampler._is_plain and self.audio_sampler._is_plain)


class Result(NamedTuple):
    tokens: list[int]  # the text, and then each codebook's code
    text_logits: NDArray[np.float32]
    hidden: NDArray[np.float32]


class _Stage(NamedTuple):
    """The temporal transformer or one slice of the depformer, up to its logits."""

    steps: list[Step]
    logits: Buffer


class Batch:
    """Buffers and programs for `count` conversations. With guidance, the negative rows follow."""

    def __init__(self, model: Architecture, weights: Weights, kind: Kind, count: int) -> None:
        self._weights, self._kind, self._count = weights, kind, count
        self._device, self._sides = weights.decoder.device, 1 + kind.is_guided
        rows, draws, width = self._sides * count, 1 + kind.slices, model.shape.width
        # One block holds what goes to the device and what comes back. The settings do both.
        fields: dict[str, tuple[Any, tuple[int, ...]]] = {
            "tokens": (np.int64, (1 + kind.streams, count)),
            "conditions": (FLOAT32, (rows, width)),
            "guidance": (FLOAT32, (2, count)),
            "settings": (np.float64, (draws, count, 4)),
            "drawn": (np.int64, (draws, count)),
            "hidden": (FLOAT32, (rows, width)),
            "text_logits": (FLOAT32, (count, model.text_vocabulary)),
        }
        self._spans, size = {}, 0
        for name, (dtype, shape) in fields.items():
            nbytes = math.prod(shape) * np.dtype(dtype).itemsize
            self._spans[name] = slice(size, size + nbytes), dtype, shape
            size += round_up(nbytes, _ALIGNMENT)
        self._inputs = np.zeros(self._spans["drawn"][0].start, np.uint8)
        self._biased: list[Any] = []  # what `_biases` were made from
        with self._device as device:
            self._block, self._buffer = device.zeros((size,), np.uint8), Buffers(device)
            self._biases = device.zeros((count, model.text_vocabulary))
            slices = weights.slices[: kind.slices]
            self._caches = [
                Cache(own.decoder, len(slices), FLOAT32, 1) for own in slices[:1] * rows
            ]
            self._stages = [self._temporal(model), *map(self._slice, range(kind.slices), slices)]

    def run(self, requests: Sequence[Request]) -> list[Result]:
        sides = range(self._sides)
        self._field("tokens", self._inputs).T[:] = [each.tokens for each in requests]
        conditions = [each.conditions[side] for side in sides for each in requests]
        self._field("conditions", self._inputs)[:] = conditions
        shares = [(each.guidance, 1 - each.guidance) for each in requests]
        self._field("guidance", self._inputs).T[:] = shares
        with self._device as device:
            caches = [each.caches[side] for side in sides for each in requests]
            self._layers.seek(caches, [each.position for each in requests] * self._sides)
            if any(each.needs_python for each in requests):
                self._run_in_stages(requests)
            else:
                self._run_at_once(requests)
            block = device.read(self._block)
        if np.isnan(self._field("settings", block)).any():
            raise ValueError(
                "step: the largest logit must be finite, but the model gave NaN or infinity"
            )
        drawn, logits, hidden = (
            self._field(name, block) for name in ("drawn", "text_logits", "hidden")
        )
        return [
            Result(drawn[:, n].tolist(), logits[n].copy(), hidden[n].copy())
            for n in range(self._count)
        ]

    def _run_at_once(self, requests: Sequence[Request]) -> None:
        settings, vocabulary = self._field("settings", self._inputs), self._biases.shape[1]
        for n, each in enumerate(requests):
            is_free = each.forced is None
            settings[0, n] = each.text_sampler._settings(vocabulary) if is_free else (0, 1, 1, 0)
            for draw, stage in enumerate(self._stages[1:], 1):
                settings[draw, n] = each.audio_sampler._settings(stage.logits.shape[1])
        # A bias for each token favours padding, or rules out all but a forced token.
        biased = [(r.forced, r.pad_token, r.text_sampler._pad_offset) for r in requests]
        if biased != self._biased:
            biases = np.zeros(self._biases.shape, FLOAT32)
            for row, (forced, pad, offset) in zip(biases, biased, strict=True):
                row[pad] = offset
                if forced is not None:
                    row[:], row[forced] = -np.inf, 0
            self._device.write(self._biases, biases)
            self._biased = biased
        self._device.write(self._block[: len(self._inputs)], self._inputs)
        self._program()

    def _run_in_stages(self, requests: Sequence[Request]) -> None:
        self._field("settings", self._inputs)[:] = 0
        self._device.write(self._block[: len(self._inputs)], self._inputs)
        for draw, (stage, run) in enumerate(zip(self._stages, self._stage_programs, strict=True)):
            run()
            rows = zip(requests, self._device.read(stage.logits), strict=True)
            tokens = [_draw_in_python(each, logits, is_text=not draw) for each, logits in rows]
            self._device.write(self._field("drawn")[draw], np.array(tokens, np.int64))

    @functools.cached_property
    def _program(self) -> Callable[[], None]:
        device, steps = self._device, []
        for draw, (own, logits) in enumerate(self._stages):
            steps += own
            if not draw:
                ones, scores = device.put(np.ones(self._count), FLOAT32), device.zeros(logits.shape)
                steps += self._sum(self._biases, [(logits, ones)], scores)
                logits = scores
            places = logits, self._field("settings")[draw], self._field("drawn")[draw]
            steps.append(Step(device.sample(*logits.shape), places))
        return device.program(steps)

    @functools.cached_property
    def _stage_programs(self) -> list[Callable[[], None]]:
        return [self._device.program(stage.steps) for stage in self._stages]

    def _field(self, name: str, block: Any = None) -> Any:
        span, dtype, shape = self._spans[name]
        return (self._block if block is None else block)[span].view(dtype).reshape(shape)

    def _temporal(self, model: Architecture) -> _Stage:
        device, weights, hidden = self._device, self._weights, self._field("hidden")
        x, tables = device.zeros(hidden.shape), (weights.text_embedding, *weights.audio_embeddings)
        self._layers = Pass(weights.decoder, x, len(x), self._kind.cache_dtype, model.context)
        steps = [Step(device.activate(x.size, "none"), (self._field("conditions"), x))]
        for n in range(1 + self._kind.streams):
            steps += self._embed(tables[n], self._field("tokens")[n], x, add=True)
        steps += *self._layers.steps, weights.norm.step(device, x, hidden)
        return self._with_head(steps, weights.text_head, hidden, self._field("text_logits"))

    def _slice(self, index: int, own: Slice) -> _Stage:
        device, buffer, rows = self._device, self._buffer, len(self._caches)
        x = buffer("x", rows, own.project_in.outputs)
        embedded = buffer("embedded", rows, own.embedding.shape[1]) if own.low_rank else x
        layers = Pass(own.decoder, x, rows, FLOAT32, self._kind.slices, buffer)
        layers.seek(self._caches, [index] * rows)
        steps = [
            *self._embed(own.embedding, self._field("drawn")[index], embedded, add=False),
            *([own.low_rank.step(device, embedded, x)] if own.low_rank else []),
            own.project_in.step(device, self._field("hidden"), x, add=True),
            *layers.steps,
            *([own.norm.step(device, x, x)] if own.norm else []),
        ]
        return self._with_head(steps, own.head, x, buffer("logits", self._count, own.head.outputs))

    def _embed(self, table: Matrix, tokens: Buffer, x: Buffer, *, add: bool) -> list[Step]:
        plan, count = self._device.take(table, self._count, add=add), self._count
        return [Step(plan, (tokens, x[top : top + count])) for top in range(0, len(x), count)]

    def _with_head(self, steps: list[Step], head: Projection, x: Buffer, logits: Buffer) -> _Stage:
        if not self._kind.is_guided:
            return _Stage([*steps, head.step(self._device, x, logits)], logits)
        both, shares = self._buffer("both", 2, *logits.shape), self._field("guidance")
        terms = [(both[side], shares[side]) for side in range(2)]
        guiding = self._sum(self._device.zeros(logits.shape), terms, logits)
        scoring = head.step(self._device, x, both.reshape((len(x), -1)))
        return _Stage([*steps, scoring, *guiding], logits)

    def _sum(self, start: Buffer, terms: list[tuple[Buffer, Buffer]], out: Buffer) -> list[Step]:
        """`start` plus each term's rows times their weights."""
        device, (rows, width) = self._device, out.shape
        steps = [Step(device.mix(rows, 1, width), (*term, out)) for term in terms]
        return [Step(device.activate(out.size, "none"), (start, out)), *steps]


def _draw_in_python(request: Request, logits: NDArray[np.float32], *, is_text: bool) -> int:
    if not is_text:
        token = request.audio_sampler.sample(logits)
    elif request.forced is not None:
        token = request.forced
    else:
        token = request.text_sampler.sample(logits, request.history, request.pad_token)
    return integer_within("step", "the sampled token", token, 0, len(logits) - 1)
