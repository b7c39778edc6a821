"""`GenerateConfig`."""

import math
from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass
from typing import Any

from numpy.typing import DTypeLike

from .._checks import check_type, integer_within, real_number
from ..nn.kv_cache import cache_dtype, cache_length
from .architecture import HIBIKI_CONDITIONS
from .lm import MoshiLm

_CALL = "GenerateConfig"
_LIMITS = {
    "generated_audio_codebooks": 1 << 10,
    "input_audio_codebooks": 1 << 10,
    "audio_vocab_size": 1 << 30,
    "acoustic_delay": 1 << 10,
    "text_pad_token": 1 << 30,
    "text_eop_token": 1 << 30,
    "text_start_token": 1 << 30,
}


@dataclass(frozen=True)
class GenerateConfig:
    """How a conversation uses a model. `GenerateConfig.for_model(lm)` is the usual way to get one.

    The defaults are those of Moshi 7B.

    Parameters
    ----------
    generated_audio_codebooks, input_audio_codebooks : int
        How many codes the model speaks, and is given, in each frame.
    audio_vocab_size : int
        The codes, and one more for padding.
    acoustic_delay : int
        The frames by which all but each speaker's first codebook lag.
    text_pad_token, text_eop_token, text_start_token : int
        Padding, the end of padding, and the first step's input.
    delays : sequence of int, optional
        A delay for each codebook, the generated ones first, in place of `acoustic_delay`.
    context : int, optional
        How many steps the KV cache keeps, up to the model's own number, which is the default.
    cache_dtype : float16, bfloat16, int8 or float32, optional
        The default is float32 for float32 weights, and otherwise float16.
    condition : str, optional
        For a model that takes one, such as Hibiki's "very_good".
    negative_condition : str, optional
    guidance : float
        Unless it is 1, the model also runs under the negative condition, and the logits are
        `negative + guidance * (positive - negative)`.

    Examples
    --------
    >>> from numbamm.moshi import GenerateConfig, MoshiLm
    >>> config = GenerateConfig.for_model(MoshiLm.load(tiny_moshi), cache_dtype="int8")
    >>> config.acoustic_delay, GenerateConfig.v0_1().acoustic_delay
    (1, 2)
    """

    __module__ = "numbamm.moshi"

    generated_audio_codebooks: int = 8
    input_audio_codebooks: int = 8
    audio_vocab_size: int = 2049
    acoustic_delay: int = 1
    text_pad_token: int = 3
    text_eop_token: int = 0
    text_start_token: int = 32000
    _: KW_ONLY
    delays: tuple[int, ...] | None = None
    context: int | None = None
    cache_dtype: DTypeLike | None = None
    condition: str | None = None
    negative_condition: str | None = None
    guidance: float = 1.0

    def __post_init__(self) -> None:
        checked: dict[str, Any] = {
            name: integer_within(_CALL, name, getattr(self, name), 0, most)
            for name, most in _LIMITS.items()
        }
        if self.delays is not None:
            if not isinstance(self.delays, Iterable):
                raise TypeError(f"{_CALL}: delays must be a sequence, got {self.delays!r}")
            most = _LIMITS["acoustic_delay"]
            delays = tuple(integer_within(_CALL, "delays", n, 0, most) for n in self.delays)
            if len(delays) != (total := self.total_audio_codebooks()):
                raise ValueError(f"{_CALL}: delays must have {total} entries, got {len(delays)}")
            checked["delays"] = delays
        if self.context is not None:
            checked["context"] = cache_length(_CALL, "context", self.context)
        if self.cache_dtype is not None:
            checked["cache_dtype"] = cache_dtype(_CALL, "cache_dtype", self.cache_dtype)
        for name in "condition", "negative_condition":
            if not isinstance(value := getattr(self, name), str | None):
                raise TypeError(f"{_CALL}: {name} must be a str or None, got {value!r}")
        checked["guidance"] = real_number(_CALL, "guidance", self.guidance)
        if not math.isfinite(checked["guidance"]):
            raise ValueError(f"{_CALL}: guidance must be finite, got {self.guidance}")
        for name, value in checked.items():
            object.__setattr__(self, name, value)

    @classmethod
    def for_model(cls, lm: MoshiLm, **changes: Any) -> "GenerateConfig":
        """The model's own codebooks, delays, tokens and condition. Keywords replace any field."""
        check_type("for_model", "lm", lm, MoshiLm)
        model = lm._stored.architecture
        fields = {
            "generated_audio_codebooks": model.slices,
            "input_audio_codebooks": model.streams - model.slices,
            "audio_vocab_size": model.audio_pad + 1,
            "acoustic_delay": max(model.delays),
            "text_pad_token": model.text_pad,
            "text_eop_token": model.text_eop,
            "text_start_token": model.text_start,
        }
        if model.model_type == "hibiki" and model.conditioner:
            changes = HIBIKI_CONDITIONS | changes
        config = cls(**fields | changes)  # type: ignore[arg-type]
        own = model.delays[: config.total_audio_codebooks()]
        if changes.keys() & {"acoustic_delay", "delays"} or config._delays()[: len(own)] == own:
            return config
        return cls(**fields | changes, delays=own)  # type: ignore[arg-type]

    @classmethod
    def v0_1(cls) -> "GenerateConfig":
        """Moshi 7B as Kyutai's Rust code and rlx-moshi run it: with a delay of 2, not 1."""
        return cls(acoustic_delay=2)

    @classmethod
    def v0_1_one_way(cls) -> "GenerateConfig":
        """The same with no listening: the user's embeddings are left out."""
        return cls(input_audio_codebooks=0, acoustic_delay=2)

    @classmethod
    def v0_1_two_ways(cls) -> "GenerateConfig":
        """For a model that speaks both sides."""
        return cls(generated_audio_codebooks=16, input_audio_codebooks=0, acoustic_delay=2)

    def audio_pad_token(self) -> int:
        return self.audio_vocab_size - 1

    def total_audio_codebooks(self) -> int:
        return self.generated_audio_codebooks + self.input_audio_codebooks

    def _delays(self) -> tuple[int, ...]:
        if self.delays is not None:
            return self.delays
        firsts = 0, self.generated_audio_codebooks
        columns = range(self.total_audio_codebooks())
        return tuple(0 if column in firsts else self.acoustic_delay for column in columns)
