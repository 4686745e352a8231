# @package _global_
# The speech prior for streams. It starts from the batch network, and learns through the batch filter.
defaults:
  - speech
  - _self_

recipe:
  seconds: [1.0, 2.0, 3.3, 3.3, 3.9, 4.6, 4.6, 5.9]

prior:
  causal: true
data:
  scenes: 1000
  validation_scenes: 48
optimizer:
  lr: 1.2e-3
trainer:
  max_epochs: 15
