# @package _global_
defaults:
  - resnet50
  - _self_
recipe:
  arch: vgg16
optim:
  lr: 0.01 # Without BatchNorm it diverges at 0.1.
