"""Top-k gradient compression: settings, the compressor, its packets and their mean."""
