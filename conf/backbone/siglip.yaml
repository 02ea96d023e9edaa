_target_: tern.backbones.siglip.SiglipWindows
model_types: [siglip, siglip2, siglip_vision_model, siglip2_vision_model]
