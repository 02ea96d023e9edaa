_target_: tern.training.losses.infonce.InfoNCE
temperature: ${oc.select:loss_defaults.infonce.temperature,null}  # null: 0.05 for each cosine that a score adds up
hard_negative_weight: ${oc.select:loss_defaults.infonce.hard_negative_weight,null}  # of a term against an image's own wrong texts alone
