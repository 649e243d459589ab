"""A module for each suite, and what they share."""
