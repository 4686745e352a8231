# @package cue
# Metres: x to the right, y out of the screen towards the talker, z up.
mics:
  - [-0.10, 0.00, 0.095]
  - [0.00, -0.02, 0.095]
  - [0.10, 0.00, 0.095]
  - [-0.10, 0.00, -0.095]
  - [0.00, 0.00, -0.095]
  - [0.10, 0.00, -0.095]
