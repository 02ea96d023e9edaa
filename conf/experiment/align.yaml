# @package _global_
# Teaches SigLIP 2, or another CLIP or SigLIP, to tell a caption from one that is wrong in a word or two. It adapts the
# last blocks of the text backbone, and trains heads on both. The image backbone stays frozen.
defaults:
  - siglip2
  - override /model: tern
  - override /loss: infonce
  - _self_

model:
  unfrozen_layers: 4
  unfrozen_image_layers: 0
  lora_rank: 16
data:
  batch_size: 32
  similar_images: 8
  hard_captions: 1
  hard_captions_per_kind: 1000
loss_defaults:
  infonce:
    temperature: 0.01
    hard_negative_weight: 3
optim:
  warmup_steps: 0.1
  pretrained_lr_scale: 15
trainer:
  max_epochs: 2
  checkpoint_every_n_steps: 50
  limit_val_batches: 0  # keep the last weights: validation goes by recall, which hardly sees what this recipe teaches
