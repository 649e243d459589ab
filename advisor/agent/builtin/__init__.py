"""The advisor that needs no language model: patterns for a message, and guides for an answer."""
