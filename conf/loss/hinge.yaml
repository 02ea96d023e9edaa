# A recipe may change these under `loss_defaults.hinge`, where no other loss sees them.
_target_: tern.training.losses.hinge.HingeLoss
margin: ${oc.select:loss_defaults.hinge.margin,0.2}
warmup_epochs: ${oc.select:loss_defaults.hinge.warmup_epochs,0}  # of hinges summed over all negatives, not the hardest
