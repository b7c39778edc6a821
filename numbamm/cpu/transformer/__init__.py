"""What a transformer does between its products: norms, gating, RoPE, attention and sampling."""
