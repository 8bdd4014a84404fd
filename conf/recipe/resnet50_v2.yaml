# @package _global_
# torchvision's IMAGENET1K_V2 settings: 8 GPUs with 128 images each. Its repeated-augmentation sampler is left out.
defaults:
  - resnet50
  - _self_
recipe:
  image_size: 176
  val_crop_size: 224
  val_resize: 232
  auto_augment: trivial_wide
  random_erase: 0.1
  label_smoothing: 0.1
  mixup: 0.2
  cutmix: 1.0
train:
  batch_size: 1024
  epochs: 600
  ema_decay: 0.999966 # for every step; torchvision's is 0.99891 for every 32nd
optim:
  lr: 0.5
  weight_decay: 2.0e-5
  decay_norms: false
  schedule: cosine
  warmup_epochs: 5
