# @package _global_
defaults:
  - override /recogniser: wav2vec2

loss:
  sdr: 0.0
  asr: 0.0
  ctc: 1.0
  taps: 256
