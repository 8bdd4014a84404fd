# @package _global_
train:
  batch_size: 256
  epochs: 20
  validate_every: 5 # On a GPU an epoch takes less time than its validation.
optim:
  name: adamw
  lr: 3.0e-3
  weight_decay: 0.01
  schedule: cosine
speed:
  precision: tf32 # In so small a model, the casts to 16 bits cost more than they save.
