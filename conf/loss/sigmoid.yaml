_target_: tern.training.losses.sigmoid.SigmoidLoss
temperature: ${oc.select:loss_defaults.sigmoid.temperature,null}  # at the start; null: 0.1 for each cosine that a score adds up
bias: ${oc.select:loss_defaults.sigmoid.bias,null}  # at the start; null: fitted to each batch, and not learnt
