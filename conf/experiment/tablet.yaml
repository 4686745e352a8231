# @package _global_
# The talker in front of a CHiME tablet. An experiment of your own has this form too.
defaults:
  - override /array: chime_tablet

cue:
  towards: [0, 1, 0]
