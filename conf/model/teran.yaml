defaults:
  - towers
  - _self_

pooling: MrSw  # of the region-word cosines: MrSw, MwSr, Symm or MrAVGw
share_final: false
