defaults:
  - data: store
  - model: teran
  - loss: hinge
  - optim: adam
  - trainer: default
  - logger: csv
  - _self_
  - experiment: small
  - optional experiment/by_model: ${experiment}_${model}  # what an experiment sets for one model only
  - command

out: ???  # the run's folder; the same command again continues the run
seed: 0

validation:
  images: 1000  # the first so many of the val split; null for all
  relevance: []  # also log nDCG by these: rouge_l, spice
  best_by: rsum  # which weights to keep: rsum, ndcg_rouge_l or ndcg_spice
