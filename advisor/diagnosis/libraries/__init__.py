"""A `Library` for each loader. To add one, put a file with a subclass here."""
