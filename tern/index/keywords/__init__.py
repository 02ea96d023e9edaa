"""Keyword search in an index's text fields. See docs/keywords.md."""
