"""Where training batches come from: the base class `BatchSource`, and the built-in sources."""
