"""Safe writes, manifests, and reading text, arrays and photos."""
