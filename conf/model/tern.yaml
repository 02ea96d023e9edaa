defaults:
  - towers
  - _self_

pooling: cls  # the cosine of I-CLS and T-CLS
share_final: true  # both towers end in the same layers
