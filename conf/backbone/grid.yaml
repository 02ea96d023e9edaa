# `--extractor NAME` takes the file here that lists the `model_type` in its config.json, and else this one.
_target_: tern.backbones.grid.FeatureGrid
model_types: []
