_target_: tern.backbones.clip.MetaClip2Family
model_types: [metaclip_2]
