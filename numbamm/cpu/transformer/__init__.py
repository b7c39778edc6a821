"""What a transformer does between its products: norms, gating, RoPE and attention."""
