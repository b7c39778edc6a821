"""What `numbamm quantize` does: choose each tensor's format, and write the file."""
