# @package _global_
# TERAN as published on Flickr30k: as on COCO, but with a smaller batch and a warm-up.
defaults:
  - teran_coco

data:
  batch_size: 30
optim:
  warmup_steps: 1000
