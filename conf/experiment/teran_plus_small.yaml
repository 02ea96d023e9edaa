# @package _global_
# teran_plus for two CPU cores. `small` has its other gains already.
defaults:
  - small

model:
  distill: ${if_teran:true,false}
