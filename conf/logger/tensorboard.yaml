kind: tensorboard  # logs/tensorboard in the run
