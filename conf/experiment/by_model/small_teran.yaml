# @package _global_
loss:
  margin: 1.0  # MrSw adds up a dozen words' cosines; with MrAVGw, use a tenth of this
