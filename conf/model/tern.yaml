defaults:
  - towers: shared
  - _self_

pooling: cls  # the cosine of I-CLS and T-CLS
