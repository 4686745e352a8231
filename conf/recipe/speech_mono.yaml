# @package _global_
# The first part of training the speech prior: single microphones, which cost least.
defaults:
  - override /separator: speech
  - override /prior: speech

recipe: # Each batch draws from these.
  mics: [1]
  seconds: [1.0, 2.7, 2.7, 3.3, 4.6]

prior:
  learn: true
  pretrained: false
loss:
  sdr: 0.0
data:
  held_out: 0.01
  batch_size: 10
  scenes: 6000
  validation_scenes: 240
optimizer:
  _target_: torchbss.app.train.soap.SOAP
  lr: 2.0e-3
  betas: [0.95, 0.98]
  weight_decay: 0.02
  period: 30
warm_up: 0.02
trainer:
  max_epochs: 5
  gradient_clip_val: 5.0
  log_every_n_steps: 50
