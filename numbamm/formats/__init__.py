"""Private: what each quantized format is, and how its bytes are held."""
