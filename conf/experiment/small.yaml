# @package _global_
# For two CPU cores: one narrow layer a side, over frozen features and a frozen MiniLM.
model:
  width: 256
  reasoning_layers: 0
  final_layers: 1
  feedforward: 512
  position: add
  use_whole_image: true
  text_model: sentence-transformers/all-MiniLM-L6-v2
  text_layers: null
  freeze_text: true
data:
  batch_size: 320
  captions_per_image: 5
  region_dropout: 0.2
  word_masking: 0.1
loss_defaults:
  hinge:
    margin: ${if_teran:1.0,0.2}  # MrSw adds up a dozen words' cosines; with MrAVGw, use a tenth of its margin
    warmup_epochs: 1
optim:
  lr: 1e-3
  weight_decay: 0.05
  warmup_steps: 50
  schedule: cosine
trainer:
  max_epochs: 10
