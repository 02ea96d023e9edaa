"""Parses arguments, calls the library, prints."""
