# @package _global_
# The published 40 pairs on each of 8 GPUs. Adam's learning rate grows with the square root of the batch.
defaults:
  - teran_coco

data:
  batch_size: 320
loss_defaults:
  hinge:
    warmup_epochs: 1  # the hardest of so many negatives would collapse an untrained model
optim:
  lr: 2.8e-5
  warmup_steps: 500
