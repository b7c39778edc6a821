"""A conversion, planned from headers alone and then carried out a tensor at a time."""

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._errors import FormatError
from ...formats.mapped import release_pages
from ...formats.table import FORMATS
from ...io.atomic import check_output
from ...io.checkpoint import entries_of
from ...io.entries import Entry, Tensor
from ...io.files import quoted
from ...io.folder import Source
from ...io.gguf_writer import write_gguf
from ...io.importance import Importance
from ...io.loading import locate, read_model
from ...io.orientation import transposed_weights
from ...io.safetensors_writer import write_safetensors
from ...io.saving import as_text, is_gguf
from ..config import describe_config
from ..stored import StoredModel, find_config, open_model
from .layout import gguf_contents, gguf_layout
from .mixtures import needs_importance
from .recipe import FLOATS, KEEP, Recipe, is_llama_cpp_model
from .step import Step


class Conversion:
    """`sources` are the tensors as they are to be named and laid out, in the order of writing.

    Those that change have `steps`, and the rest are copied. `notes` are remarks for the user, each
    with the tensors that it is about. To `calibrate`, they go in the order of their use in `model`.
    """

    def __init__(
        self,
        where: str | os.PathLike[str],
        target: Path,
        recipe: Recipe,
        *,
        filename: str | None = None,
        revision: str | None = None,
        bare: bool = False,
        importance: Path | None = None,
        calibrate: bool = False,
    ) -> None:
        self.target, self._recipe, self._importance = target, recipe, importance
        self.notes: dict[str, list[str]] = {}
        source, name = locate(where, filename, revision)
        self.metadata: Mapping[str, Any]
        if is_gguf(target) and not bare and _states_architecture(source, name):
            given = open_model(source, name)
            model, title = gguf_layout(given), Path(os.path.abspath(where)).name
            self.sources, self.metadata = gguf_contents(model, title)
            if (context := model.description.context) != given.description.context:
                remark = f"Cut to {context}, since llama.cpp ignores this family's sliding window"
                self._note(remark, "the context length")
        else:
            checkpoint = read_model(source, name)
            self.sources, self.metadata = entries_of(checkpoint), checkpoint.metadata
        self.inputs = [source.fetch(name), *source.shards]
        check_output(target, [*source.shards, *([importance] if importance else [])])
        for entry in self.sources.values():
            if not entry.supported:
                entry()  # raises now, and not after an hour's work

        self.model: StoredModel | None = None
        if calibrate:
            if not (is_gguf(target) and is_llama_cpp_model(self.metadata)):
                raise ValueError(
                    "--calibrate: OUT must be a .gguf file of a model, not bare tensors"
                )
            self.model = gguf_layout(open_model(source, name))
            # llama.cpp's files begin with the head, which would wait for every layer to be held.
            self.sources |= {name: self.sources.pop(name) for name in self.model.tensors}

        self._transposed = transposed_weights({name: e.shape for name, e in self.sources.items()})
        self.steps = self._plan()
        if importance is not None:
            self._attach(importance)

    def write(
        self,
        observe: Callable[[str, Tensor, Tensor], None],
        apply: Callable[[Step, NDArray[Any]], Tensor] = Step.apply,
    ) -> None:
        """`apply` makes each tensor that changes. `observe` sees every one, before and after."""
        mixture = self._recipe.mixture if is_llama_cpp_model(self.metadata) else None
        is_blind = self._importance is None and self.model is None
        if mixture and is_blind and needs_importance(mixture):
            raise ValueError(
                f"--format: {mixture} ruins a model unless it has --importance or --calibrate"
            )

        def produce(name: str) -> Tensor:
            release_pages()  # those of the tensor before, which has been written by now
            source = result = self.sources[name]()
            if name in self.steps:
                source = np.asarray(source)
                result = apply(self.steps[name], source)
            observe(name, source, result)
            return result

        planned = {
            name: Entry(
                partial(produce, name),
                step.format,
                step.shape,
                dtype=FLOATS.get(step.format),
                has_scale=step.format == "nvfp4",
            )
            if (step := self.steps.get(name))
            else replace(entry, make=partial(produce, name))
            for name, entry in self.sources.items()
        }
        if is_gguf(self.target):
            write_gguf(self.target, planned, self._recipe.gguf_metadata(self.metadata, planned))
        else:
            write_safetensors(self.target, planned, as_text(self.metadata))

    def _plan(self) -> dict[str, Step]:
        recipe, steps = self._recipe, {}
        choices = recipe.choose(self.sources, self.metadata, self._importance is not None)
        for name, (format, reason) in choices.items():
            source = self.sources[name]
            if reason:
                self._note(f"{'Unchanged' if format == KEEP else format}, because {reason}", name)
            if format == KEEP or recipe.is_done(source, format):
                continue
            steps[name] = step = Step(name, source.shape, format, recipe.options(format))
            if source.dtype is None and format in FORMATS:
                self._note(f"Quantized again, so the error adds to that of {source.format}", name)
            if name in self._transposed and step.is_quantized:  # the model's code expects that
                self._note("Stored as (K, N) and left that way, so their product is x @ q", name)
            if format in ("q8_1", "q8_k") and is_llama_cpp_model(self.metadata):
                self._note(f"llama.cpp can't run the model, as it has no {format} weights", name)
        return steps

    def _attach(self, file: Path) -> None:
        importance = Importance(file)
        quantized = [step for step in self.steps.values() if step.is_quantized]
        if not any(step.name in importance for step in quantized):
            example = f", such as {quoted(quantized[-1].name)}" if quantized else ""
            raise ValueError(
                f"--importance: {quoted(file)} names no tensor to be quantized{example}"
            )
        for step in quantized:
            if step.name in self._transposed:  # a square one would take it along the wrong axis
                self._note("Their importance is by row, so all columns count alike", step.name)
            elif step.name in importance:
                importance.for_tensor(step.name, step.shape)  # a bad one stops us before the work
                step.importance = importance
            else:
                self._note("Not in the importance file, so all columns count alike", step.name)

    def _note(self, remark: str, name: str) -> None:
        self.notes.setdefault(remark, []).append(name)


def _states_architecture(source: Source, name: str) -> bool:
    """Whether a config says what model this is. One that we can't write is refused."""
    config = find_config(source, name)
    if config is None or not (config.get("model_type") or config.get("architectures")):
        return False
    try:
        describe_config(config)
    except FormatError as error:
        raise FormatError(f"{error}; --bare writes just the tensors") from None
    return True
