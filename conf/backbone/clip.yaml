_target_: tern.backbones.clip.ClipWindows
model_types: [clip]
