"""The report's types, and saved runs."""
