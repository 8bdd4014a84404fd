# @package _global_
defaults:
  - resnet50
  - _self_
recipe:
  arch: resnet18
