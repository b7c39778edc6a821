"""Private: the array operations. Each checks its arguments, then calls a backend."""
