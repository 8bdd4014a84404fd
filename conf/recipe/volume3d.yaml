# @package _global_
train:
  batch_size: 20
  epochs: 30
optim:
  name: adamw
  lr: 1.0e-3
  weight_decay: 0.01
  schedule: cosine
