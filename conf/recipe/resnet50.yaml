# @package _global_
# torchvision's IMAGENET1K_V1 settings: 8 GPUs with 32 images each.
recipe:
  module: image_classification
  arch: resnet50
train:
  batch_size: 256
  epochs: 90
optim:
  name: sgd
  lr: 0.1
  momentum: 0.9
  weight_decay: 1.0e-4
  schedule: step
  step_epochs: 30
  step_gamma: 0.1
