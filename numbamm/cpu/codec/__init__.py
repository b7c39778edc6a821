"""What an audio codec needs: products with packed float32 weights, activations and codebooks."""
