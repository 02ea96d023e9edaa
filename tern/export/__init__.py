"""Takes vectors and runs out of tern."""
