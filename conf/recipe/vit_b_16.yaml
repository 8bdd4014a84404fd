# @package _global_
# torchvision's IMAGENET1K_V1 settings: 8 GPUs with 512 images each. Its repeated-augmentation sampler is left out.
recipe:
  module: image_classification
  arch: vit_b_16
  auto_augment: rand
  label_smoothing: 0.11
  mixup: 0.2
  cutmix: 1.0
train:
  batch_size: 4096
  epochs: 300
  clip_norm: 1.0
  ema_decay: 0.99973 # for every step; torchvision's is 0.99126 for every 32nd
optim:
  name: adamw
  lr: 0.003
  weight_decay: 0.3
  schedule: cosine
  warmup_epochs: 30
