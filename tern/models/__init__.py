"""TERN and TERAN as plain modules, and their scoring functions."""
