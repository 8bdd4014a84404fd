# @package _global_
train:
  batch_size: 64
  epochs: 10
  validate_every: 5 # On a GPU an epoch takes less time than its validation.
optim:
  name: adamw
  lr: 2.0e-3
  weight_decay: 0.05
  schedule: cosine
speed:
  precision: tf32 # In so small a model, the casts to 16 bits cost more than they save.
