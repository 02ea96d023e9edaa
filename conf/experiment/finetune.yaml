# @package _global_
# Adapts the last blocks and the projections of SigLIP 2, or of another CLIP or SigLIP (model.pretrained, or the
# store's). What the frozen blocks give is cached, so it suits a CPU.
defaults:
  - siglip2
  - override /model: tern
  - override /loss: infonce
  - _self_

model:
  vector_heads: false
  unfrozen_layers: 4
  lora_rank: 16
  unfrozen_projections: true
data:
  batch_size: 160
  captions_per_image: 5
  similar_images: 8
loss_defaults:
  infonce:
    temperature: 0.0075
optim:
  warmup_steps: 0.1
  pretrained_lr_scale: 7  # for adapters; with model.lora_rank=null, give 0.2
validation:
  times: 5
  patience: 2
  shares: [0.75, 0.5, 0.25, 0]
trainer:
  precision: fastest
  max_epochs: null
  steps: auto
  log_every_n_steps: auto
  checkpoint_every_n_steps: 50
