defaults:
  - data: store
  - model: teran
  - loss: hinge
  - optim: adam
  - trainer: default
  - logger: csv
  - _self_
  - experiment: small
  - command

out: ???  # the run's folder; the same command again continues the run
seed: 0
init_from: null  # start from this run's model and weights
trust_code: false  # let that run import the classes outside tern that it names

model:
  pretrained: null  # the pretrained model that reads the photos; by default the store's or init_from's, else siglip2

validation:
  images: 1000  # the first so many of the val split; null for all
  relevance: []  # also log nDCG by these: rouge_l, spice
  best_by: rsum  # which weights to keep: rsum, ndcg_rouge_l or ndcg_spice
  times: null  # validate this often in the whole run, evenly spread and at the last step; null: after each epoch
  patience: null  # stop early once so many validations in a row have not improved on the best
  shares: null  # WiSE-FT: at the end, also try the pretrained weights plus these fractions of their change, such as [0.75,0.5]
