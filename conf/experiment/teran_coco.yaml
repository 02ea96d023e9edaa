# @package _global_
# TERAN as published (Messina et al., TOMM 2021).
defaults:
  - override /model: teran

data:
  batch_size: 40
  positives: paired
optim:
  lr: 1e-5
  decay_epoch: 20
trainer:
  max_epochs: 30
