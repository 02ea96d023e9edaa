defaults:
  - towers: separate
  - _self_

pooling: MrSw  # of the region-word cosines: MrSw, MwSr, Symm or MrAVGw
