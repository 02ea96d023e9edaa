_target_: tern.backbones.open_clip_image.OpenClipWindows
model_types: [open_clip]  # a model with an open_clip_config.json, and no weights for transformers
