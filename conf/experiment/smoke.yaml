# @package _global_
# Proves a set-up in about a minute: the store, the papers' BERT, every rank, validation and a checkpoint.
model:
  width: 64
  reasoning_layers: 0
  final_layers: 1
  feedforward: 128
  position: add
  text_layers: 1
data:
  batch_size: 64
loss_defaults:
  hinge:
    warmup_epochs: 2
optim:
  lr: 1e-3
  pretrained_lr_scale: 0.1
validation:
  images: 100
trainer:
  max_epochs: 2
  limit_train_batches: 20
  log_every_n_steps: 5
