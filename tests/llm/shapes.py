"""Headers of models that between them reach every rule of llama-quantize's mixtures."""

# architecture, layers, heads for a key and value head, experts, width, MLP width, own head
SHAPES = {
    "plain": ("llama", 32, 1, 0, 256, 256, True),
    "grouped and tied": ("qwen3", 28, 4, 0, 256, 512, False),
    "70B": ("llama", 80, 8, 0, 256, 256, True),
    "65B": ("llama", 80, 1, 0, 256, 256, True),
    "eight experts": ("llama", 17, 2, 8, 256, 256, True),
    "many experts": ("qwen3moe", 18, 2, 16, 256, 256, True),
    "awkward": ("llama", 30, 4, 0, 96, 256, False),
    "very awkward": ("qwen2", 9, 2, 0, 80, 96, True),
}


def header(name):
    """The metadata, and each tensor's shape. Only K matters, so there are few rows."""
    arch, layers, group, experts, width, hidden, has_head = SHAPES[name]
    keys = {"block_count": layers, "context_length": 64, "embedding_length": width}
    keys |= {"feed_forward_length": hidden, "attention.layer_norm_rms_epsilon": 1e-5}
    keys |= {"attention.head_count": 8, "attention.head_count_kv": 8 // group}
    layer = {f"attn_{part}.weight": (2, width) for part in ("q", "k", "v", "output")}
    layer |= {"attn_norm.weight": (width,), "attn_q.bias": (width,)}
    mlp = {"gate": (2, width), "up": (2, width), "down": (2, hidden)}
    if experts:
        keys |= {"expert_count": experts, "expert_used_count": 2}
        layer["ffn_gate_inp.weight"] = experts, width
        layer |= {f"ffn_{part}_exps.weight": (2, *shape) for part, shape in mlp.items()}
    else:
        layer |= {f"ffn_{part}.weight": shape for part, shape in mlp.items()}
    shapes = {"token_embd.weight": (2, width)} | ({"output.weight": (2, width)} if has_head else {})
    shapes |= {
        "one_row.weight": (1, 256),
        "lookup_table": (2, 256),
        "blk.0.shortconv.in_proj.weight": (2, 256),
    }
    shapes |= {f"blk.{n}.{part}": shape for n in range(layers) for part, shape in layer.items()}
    return {"general.architecture": arch} | {f"{arch}.{k}": v for k, v in keys.items()}, shapes
