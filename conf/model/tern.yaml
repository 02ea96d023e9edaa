defaults:
  - towers: shared
  - _self_

kind: tern
pooling: cls  # the cosine of I-CLS and T-CLS
