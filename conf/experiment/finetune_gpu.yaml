# @package _global_
# `finetune` for a GPU: all blocks, from cropped photos, in large batches.
defaults:
  - finetune
  - _self_

model:
  unfrozen_layers: all
  unfrozen_projections: false
data:
  batch_size: 512
  captions_per_image: 1
  crop: 0.6
  workers: 8
optim:
  pretrained_lr_scale: 3
trainer:
  chunk_size: 64
  max_epochs: 4
  checkpoint_every_n_steps: 500
