# @package _global_
train:
  batch_size: 8
  epochs: 25
optim:
  name: adam
  lr: 2.0e-4
  momentum: 0.5
