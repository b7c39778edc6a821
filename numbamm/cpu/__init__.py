"""Private: the CPU backend. Its functions trust their arguments; `ops` checks them."""
