# What every command shares.
defaults:
  - separator: speech
  # Without a choice in these groups, the separator takes its own default.
  - prior: null
  - preconditioner: null
  - rule: null
  - dereverb: null
  - _self_
  - array: null # sets cue.mics
  - override hydra/job_logging: warnings
  - override hydra/help: null # --help is ours, and reading these would slow every start.
  - override hydra/hydra_help: null

checkpoint: null # a trained front end, in the place of those groups

front_end:
  n_fft: null # by the separator and the sample rate
  hop: null # a quarter of n_fft
  max_latency: null # in seconds, for an online separator; by default a frame
  postfilter: null # true or false; by default on for speech and five
  align: null # false leaves the clocks of several devices as they are

cue: # whom to put first
  mics: null # positions in metres, [[x, y, z], ...]
  towards: null # from the array to the talker, [x, y, z]
  segments: null # when the talker speaks, in seconds, [[start, end], ...]

device: auto # the GPU if there is one; or cpu, cuda:1, ...

hydra:
  run:
    dir: "" # A run leaves no record of Hydra's unless it is given a folder.
  sweep:
    dir: "" # --out for train and demo, and otherwise multirun/DATE/TIME
