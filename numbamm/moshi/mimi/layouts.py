"""What each maker calls Mimi's tensors."""

from typing import NamedTuple


class Layout(NamedTuple):
    stage: str  # of a side and an index
    conv: str
    transposed_conv: str
    downsample: str
    upsample: str
    layer: str  # of a side and an index
    # Where there are several spellings, each is a tuple of the tensors that stack up to it.
    qkv: tuple[tuple[str, ...], ...]
    mix: tuple[tuple[str, ...], ...]
    mlp: tuple[str, str]
    norms: tuple[str, str]
    scales: tuple[str, str]
    interleaved: bool  # RoPE's pairs: transformers reordered the rows of q and k to suit its own
    quantizers: tuple[str, str]
    book: str  # of an index
    centroid_sums: str


TRANSFORMERS = Layout(
    stage="{}.layers.{}",
    conv="conv",
    transposed_conv="conv",
    downsample="downsample.conv",
    upsample="upsample.conv",
    layer="{}_transformer.layers.{}",
    qkv=(("q_proj.weight", "k_proj.weight", "v_proj.weight"),),
    mix=(("o_proj.weight",),),
    mlp=("mlp.fc1", "mlp.fc2"),
    norms=("input_layernorm", "post_attention_layernorm"),
    scales=("self_attn_layer_scale", "mlp_layer_scale"),
    interleaved=False,
    quantizers=("semantic_residual_vector_quantizer", "acoustic_residual_vector_quantizer"),
    book="layers.{}.codebook",
    centroid_sums="embed_sum",
)
KYUTAI = Layout(
    stage="{}.model.{}",
    conv="conv.conv",
    transposed_conv="convtr.convtr",
    downsample="downsample.conv.conv.conv",
    upsample="upsample.convtr.convtr.convtr",
    layer="{}_transformer.transformer.layers.{}",
    qkv=(("in_proj_weight",), ("in_proj.weight",), ("in_projs.0.weight",)),
    mix=(("out_proj.weight",), ("out_projs.0.weight",)),
    mlp=("linear1", "linear2"),
    norms=("norm1", "norm2"),
    scales=("layer_scale_1", "layer_scale_2"),
    interleaved=True,
    quantizers=("rvq_first", "rvq_rest"),
    book="vq.layers.{}._codebook",
    centroid_sums="embedding_sum",
)
LAYOUTS = TRANSFORMERS, KYUTAI
