# @package _global_
# Likewise on 16 GPUs.
defaults:
  - teran_coco_8gpu

data:
  batch_size: 640
optim:
  lr: 4e-5
