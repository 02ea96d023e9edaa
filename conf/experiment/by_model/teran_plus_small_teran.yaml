# @package _global_
defaults:
  - small_teran
  - teran_plus_teran
