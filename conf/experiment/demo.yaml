# @package _global_
# The small model, cut down to what drawn scenes need.
defaults:
  - small

model:
  width: 128
  feedforward: 256
data:
  batch_size: 160
optim:
  lr: 2e-3
  warmup_steps: 10
trainer:
  devices: 1
  max_epochs: 12
