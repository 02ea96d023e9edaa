_target_: tern.backbones.detr.DetrBoxes
model_types: [detr]
