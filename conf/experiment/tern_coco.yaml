# @package _global_
# TERN as published (Messina et al., ICPR 2020).
defaults:
  - override /model: tern

data:
  batch_size: 80
  positives: paired
optim:
  lr: 2e-6
  warmup_steps: 1000
  decay_epoch: 30
trainer:
  max_epochs: 40
