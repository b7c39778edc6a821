"""What a language model's config.json says, checked. What we can't compute is refused by name."""

from collections.abc import Collection
from typing import NamedTuple

from ..device.protocol import MAX_CACHE_LENGTH, MAX_HEAD_SIZE
from ..io.files import quoted
from ..io.settings import Settings

# The first models were published without a config, so this is what one that gives no sizes means.
MOSHI_7B = {
    "dim": 4096,
    "num_heads": 32,
    "num_layers": 32,
    "context": 3000,
    "text_card": 32000,
    "card": 2048,
    "n_q": 16,
    "dep_q": 8,
    "delays": [0, *2 * [0, 1, 1, 1, 1, 1, 1, 1]],
    "gating": "silu",
    "norm": "rms_norm_f32",
    "positional_embedding": "rope",
    "depformer_dim": 1024,
    "depformer_num_heads": 16,
    "depformer_num_layers": 6,
    "depformer_multi_linear": True,
    "depformer_pos_emb": "none",
    "depformer_weights_per_step": True,
}
NORM_EPS = {"rms_norm": 1e-5, "rms_norm_f32": 1e-8, "layer_norm": 1e-5, "layer_norm_f32": 1e-8}
HIBIKI_CONDITIONS = {"condition": "very_good", "negative_condition": "very_bad"}

_MODEL_TYPES = "moshi", "stt", "hibiki"
_MAX_SIZE = 1 << 24
_MAX_STREAMS = _MAX_LAYERS = _MAX_DELAY = 1 << 10
_MAX_SECONDS = 3600
_PER_STACK = "num_heads", "num_layers", "kv_repeat", "max_period", "gating", "layer_scale"
_READ = {
    *MOSHI_7B,
    *_PER_STACK,
    *(f"depformer_{key}" for key in (*_PER_STACK, "norm", "low_rank_embeddings")),
    *("depformer_weights_per_step_schedule", "causal", "conditioners", "fuser", "text_card_out"),
    *("existing_text_padding_id", "existing_text_end_padding_id"),
    *("model_type", "lm_gen_config", "stt_config"),
}
# These say where files are, or repeat what the tensors show, or matter only in training.
# Fine-tuning writes `lora` beside merged weights too; an adapter's own tensors are refused by name.
_INERT = {
    *("moshi_name", "mimi_name", "mimi_config_name", "tokenizer_name", "model_id"),
    *("hidden_scale", "depformer_dim_feedforward", "extra_heads_num_heads", "extra_heads_dim"),
    *("quantize", "quantization", "quantization_config", "depformer_context", "depformer_causal"),
    *("gradient_checkpointing", "lora", "lora_rank", "lora_scaling"),
}
_REFUSED = {
    "architectures": "transformers' layout; use Kyutai's PyTorch, candle or MLX files",
    "cross_attention": "cross-attention",
    "demux_second_stream": "two text streams",
    "demux_second_text_stream": "two text streams",
    "tts_config": "text-to-speech models",
    "lora_name": "unmerged LoRA weights",
    "norm_emb": "normalised embeddings",
    "bias_proj": "biased heads",
}


class Shape(NamedTuple):
    width: int
    layers: int
    heads: int
    kv_heads: int
    rope_base: float | None  # None for no positions at all
    interleaved: bool

    @property
    def head_size(self) -> int:
        return self.width // self.heads

    @property
    def qkv_width(self) -> int:
        return (self.heads + 2 * self.kv_heads) * self.head_size


class Depformer(NamedTuple):
    shape: Shape
    schedule: tuple[int, ...]  # each slice's set of weights
    input_per_set: bool
    rank: int | None  # of its embeddings
    norm: str | None  # before each head


class Conditioner(NamedTuple):
    name: str
    bins: int
    width: int
    values: tuple[str, ...] | None  # None if any text is hashed to a bin


class Sampling(NamedTuple):
    temperature: float
    top_k: int


class Architecture:
    def __init__(self, config: Settings) -> None:
        if not config.values.keys() & MOSHI_7B.keys():
            config = config.with_defaults(MOSHI_7B)
        stated_type = config.get("model_type") and config.choice("model_type", _MODEL_TYPES)
        for key, meaning in _REFUSED.items():
            config.forbid(key, meaning)
        _refuse_others(config, {*_READ, *_INERT, *_REFUSED})
        self.config = config
        # Absent keys have the defaults of Kyutai's PyTorch code, which made the weights.
        config.choice("causal", (True,), True)
        self.norm: str = config.choice("norm", ("rms_norm", "rms_norm_f32"), "layer_norm")
        self.shape = _shape(config, "", "positional_embedding")
        self.context = config.size("context", most=MAX_CACHE_LENGTH)

        self.text_start = tokens = config.size("text_card", 32000, most=_MAX_SIZE)
        self.text_vocabulary = config.size("text_card_out", tokens, most=tokens + 1)
        self.text_pad = config.size("existing_text_padding_id", 3, least=0, most=tokens - 1)
        self.text_eop = config.size("existing_text_end_padding_id", 0, least=0, most=tokens - 1)
        self.audio_pad = config.size("card", 1024, most=_MAX_SIZE)
        self.streams = config.size("n_q", 8, most=_MAX_STREAMS)
        self.slices = config.size("dep_q", 8, least=0, most=self.streams)
        text_delay, *delays = _counts(config, "delays", self.streams + 1, _MAX_DELAY)
        if text_delay:
            raise config.refusal(f"delays[0] is {text_delay}, and delayed text is not supported")
        self.delays, self.codebooks = tuple(delays), max(self.slices, self.streams - self.slices)
        self.depformer = _depformer(config, self.slices) if self.slices else None
        self.conditioner = _conditioner(config)
        self.model_type: str = stated_type or _evident_type(self.slices, self.conditioner)

        advice, stt = config.section("lm_gen_config"), config.section("stt_config")
        self.text_sampling = _sampling(advice, "_text", Sampling(0.7, 25))
        self.audio_sampling = _sampling(advice, "", Sampling(0.8, 250))
        self.text_delay_seconds = stt.number("audio_delay_seconds", 0, least=0, most=_MAX_SECONDS)
        self.prefix_seconds = stt.number(
            "audio_silence_prefix_seconds", 0, least=0, most=_MAX_SECONDS
        )


def _evident_type(slices: int, conditioner: Conditioner | None) -> str:
    """Kyutai's MLX code reads no model_type, and its Hibiki was published without one."""
    if not slices:
        return "stt"
    offered = (conditioner and conditioner.values) or ()
    return "hibiki" if HIBIKI_CONDITIONS["condition"] in offered else "moshi"


def _shape(config: Settings, prefix: str, positions: str) -> Shape:
    def key(name: str) -> str:
        """The depformer inherits what it doesn't set."""
        return prefix + name if prefix + name in config.values else name

    config.choice(key("gating"), ("silu",), "none")
    if config.get(key("layer_scale")) is not None:
        raise config.refusal(f"{key('layer_scale')} is set, and numbamm doesn't read layer scales")
    width = config.size(prefix + "dim", most=_MAX_SIZE)
    heads = config.size(prefix + "num_heads", 8)
    group = config.size(key("kv_repeat"), 1)
    if width % (2 * heads) or heads % group or width // heads > MAX_HEAD_SIZE:
        raise config.refusal(
            f"{prefix}dim {width} must be {prefix}num_heads {heads} times an even size up to"
            f" {MAX_HEAD_SIZE}, and kv_repeat {group} must divide the heads"
        )
    kind = config.choice(positions, ("rope", "rope_concat", "none"), "sin")
    base = None if kind == "none" else config.number(key("max_period"), 1e4, least=1)
    layers = config.size(key("num_layers"), most=_MAX_LAYERS)
    return Shape(width, layers, heads, heads // group, base, kind == "rope")


def _depformer(config: Settings, slices: int) -> Depformer:
    config.choice("depformer_weights_per_step", (True,), False)
    schedule, rank = "depformer_weights_per_step_schedule", "depformer_low_rank_embeddings"
    has = {key for key in config.values if config.get(key) is not None}
    return Depformer(
        _shape(config, "depformer_", "depformer_pos_emb"),
        _counts(config, schedule, slices, slices - 1) if schedule in has else (*range(slices),),
        config.choice("depformer_multi_linear", (True, False), False),
        config.size(rank, most=_MAX_SIZE) if rank in has else None,
        config.choice("depformer_norm", NORM_EPS) if "depformer_norm" in has else None,
    )


def _conditioner(config: Settings) -> Conditioner | None:
    fuser, every = config.section("fuser"), config.section("conditioners")
    for method in "cross", "prepend":
        if fuser.get(method):
            raise config.refusal(f"fuser.{method} is set, and numbamm only sums conditions")
    names = list(every.values)
    if len(names) > 1 or fuser.get("sum", []) != names:
        raise config.refusal(
            f"conditioners {quoted(names)} and fuser.sum {quoted(fuser.get('sum', []))} are not"
            " supported; numbamm reads one summed condition"
        )
    if not names:
        return None
    every.section(names[0]).choice("type", ("lut",))
    table = every.section(names[0]).section("lut")
    _refuse_others(table, {"n_bins", "dim", "tokenizer", "possible_values", "init_scale"})
    table.choice("tokenizer", ("noop",))
    bins, values = table.size("n_bins", most=_MAX_SIZE), table.get("possible_values")
    if values is not None:
        is_text = isinstance(values, list) and all(isinstance(value, str) for value in values)
        if not is_text or len(values) > bins:
            raise config.refusal(f"possible_values must be up to {bins} strings: {quoted(values)}")
        values = tuple(values)
    return Conditioner(names[0], bins, table.size("dim", most=_MAX_SIZE), values)


def _sampling(advice: Settings, suffix: str, usual: Sampling) -> Sampling:
    temperature = advice.number("temp" + suffix, usual.temperature, least=0)
    return Sampling(
        temperature if advice.get("use_sampling", True) else 0,
        advice.size("top_k" + suffix, usual.top_k, least=0, most=_MAX_SIZE),
    )


def _refuse_others(config: Settings, known: Collection[str]) -> None:
    for key in config.values:
        if key not in known:
            raise config.refusal(f"the key {quoted(key)} is not supported")


def _counts(config: Settings, key: str, length: int, most: int) -> tuple[int, ...]:
    values = config.get(key)
    if not isinstance(values, list) or len(values) != length:
        raise config.refusal(f"{key} must list {length} integers, got {quoted(values)}")
    return tuple(Settings(config.path, {key: n}).size(key, least=0, most=most) for n in values)
