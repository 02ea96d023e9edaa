# @package _global_
# Teaches heads on SigLIP 2, or on another CLIP or SigLIP, to tell a caption from one that is wrong in a word or two.
defaults:
  - siglip2
  - override /loss: infonce
  - _self_

model:
  phrases: true
data:
  batch_size: 128
  captions_per_image: 2
  similar_images: 8
  hard_captions: 1
loss_defaults:
  infonce:
    temperature: 0.01
trainer:
  max_epochs: 3
