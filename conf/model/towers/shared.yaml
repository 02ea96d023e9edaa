# @package model
defaults:
  - separate

share_final: true
