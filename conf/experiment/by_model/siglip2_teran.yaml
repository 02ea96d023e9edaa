# @package _global_
model:
  pooling: fused  # the single vectors' cosine, plus each word's best region by a learnt weight
