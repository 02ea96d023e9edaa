_target_: tern.training.losses.infonce.InfoNCE
temperature: ${oc.select:loss_defaults.infonce.temperature,null}  # null: 0.05 for each cosine that a score adds up
