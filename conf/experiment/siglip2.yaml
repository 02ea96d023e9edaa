# @package _global_
# Starts as SigLIP 2, or whichever CLIP or SigLIP prepared the store, and learns your data in minutes.
defaults:
  - override /model/towers: pretrained

data:
  batch_size: 256
loss:
  margin: 0.025  # scores are half of a cosine
optim:
  lr: 1e-4
  pretrained_lr_scale: 0.1
  warmup_steps: 10
  schedule: cosine
trainer:
  max_epochs: 4
