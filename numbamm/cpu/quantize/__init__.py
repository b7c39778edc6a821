"""Encoders. Each lane holds one row, so the scalar algorithm runs on a strip of rows at once."""
