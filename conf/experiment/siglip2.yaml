# @package _global_
# Starts as SigLIP 2, or another CLIP or SigLIP (model.pretrained, or the store's), and learns your data in minutes.
defaults:
  - override /model/towers: pretrained

model:
  pooling: ${if_teran:fused,cls}  # fused: the single vectors' cosine, plus each word's best region by a learnt weight
data:
  batch_size: 256
loss_defaults:  # a loss sees half of each cosine, and these models' cosines span a narrow range
  hinge:
    margin: 0.025
  infonce:
    temperature: 0.005
  sigmoid:
    temperature: 0.005
optim:
  lr: 1e-4
  pretrained_lr_scale: 0.1
  warmup_steps: 10
  schedule: cosine
trainer:
  max_epochs: 4
