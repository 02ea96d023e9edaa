# @package _global_
# The published TERAN, with those gains of later work that measured better at the small size.
defaults:
  - teran_coco

model:
  distill: ${if_teran:true,false}
data:
  positives: all
  region_dropout: 0.2
  word_masking: 0.1
loss_defaults:
  hinge:
    warmup_epochs: 1
