"""Products with quantized weights: `rounded` on int8 activations, and `exact` on floats."""
