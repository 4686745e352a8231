defaults:
  - enhance
  - override separator: auxiva
  - _self_
