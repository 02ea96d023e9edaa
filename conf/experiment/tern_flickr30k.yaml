# @package _global_
# The same sizes and settings as on COCO.
defaults:
  - tern_coco
