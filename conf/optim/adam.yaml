lr: 1e-5
pretrained_lr_scale: 1.0  # the rate of pretrained layers, as a share of lr
weight_decay: 0.0  # decoupled, as in AdamW
clip: 2.0  # the gradient's greatest norm; null for none
warmup_steps: 0  # the rate rises linearly over these
schedule: step  # step: a tenth of the rate from decay_epoch on; cosine: down to 0 at trainer.max_epochs
decay_epoch: 20
