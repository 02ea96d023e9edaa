"""Caption readers, feature readers, the store and batches."""
