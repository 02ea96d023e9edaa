"""The contract of a loss, and the built-in ones."""
