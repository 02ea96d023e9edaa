# @package _global_
# The published TERAN, with those gains of later work that measured better at the small size.
defaults:
  - teran_coco

data:
  region_dropout: 0.2
  word_masking: 0.1
loss:
  warmup_epochs: 1
