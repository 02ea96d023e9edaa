defaults:
  - towers: separate
  - _self_

kind: teran  # what `if_teran` in a recipe asks about
pooling: MrSw  # of the region-word cosines: MrSw, MwSr, Symm or MrAVGw
