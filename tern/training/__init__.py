"""Training on Lightning: batches, the loss, the module and its callbacks."""
