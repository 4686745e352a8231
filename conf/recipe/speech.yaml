# @package _global_
# The second part of training the speech prior: arrays, through the filter.
defaults:
  - speech_mono
  - _self_

recipe:
  mics: [1, 2, 2, 2, 2, 3, 4, 4, 4, 5, 6, 6, 7, 8]
  seconds: [0.5, 1.0, 2.0, 3.3, 3.3, 3.9, 4.6, 4.6, 5.9]

loss:
  sdr: 0.7
  taps: 512
data:
  batch_size: 4
  scenes: 1200
  validation_scenes: 96
optimizer:
  lr: 1.5e-3
trainer:
  max_epochs: 24
  gradient_clip_val: 10.0
