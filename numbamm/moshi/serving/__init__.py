"""A server for many live conversations, in the protocols of Kyutai's own."""
