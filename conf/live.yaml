# `enhance - -`
defaults:
  - pipe
  - override separator: online_speech
  - _self_
