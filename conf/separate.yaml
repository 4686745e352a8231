defaults:
  - enhance
  - override separator: ngiva
  - _self_
