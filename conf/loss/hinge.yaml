margin: 0.2
warmup_epochs: 0  # of hinges summed over all negatives, before only the hardest count
