# AdamW. For another: +optim._target_=torch.optim.SGD +optim.momentum=0.9
lr: 1e-5
pretrained_lr_scale: 1.0  # the learning rate of the backbones, as a multiple of lr
weight_decay: 0.0  # decoupled, as in AdamW
clip: 2.0  # the gradient's greatest norm; null for none
warmup_steps: 0  # the learning rate rises linearly over these; or over a fraction of the run, such as 0.1
schedule: step  # step: a tenth of lr from decay_epoch on; cosine: down to 0 at the run's last step; constant
decay_epoch: 20
