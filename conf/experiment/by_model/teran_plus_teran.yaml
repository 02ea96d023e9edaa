# @package _global_
model:
  distill: true
