# `separate - -`
defaults:
  - enhance
  - override separator: online_auxiva
  - _self_

device: cpu # A GPU gains nothing on a hop at a time.
