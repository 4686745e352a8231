defaults:
  - model
  - recogniser: null
  - loss: sdr
  - _self_
  - recipe: none # speech_mono, speech and speech_causal train the speech prior, in this order

seed: 0
sample_rate: 16000 # All audio is brought to it.

data:
  # Scenes are simulated from speech and noise, unless there are mixtures. Each is a list of corpora.
  speech: null # by default the bundled synthetic talkers
  noise: null # by default synthetic machines
  mixtures: null
  references: null # a corpus for each talker in the mixtures, with their ids
  held_out: 0.1 # the share of the speech or the mixtures that validates
  allow_pipes: false
  seconds: 3.0 # of an example, unless its transcript is needed
  batch_size: 2
  workers: 0 # processes that load and simulate
  scenes: 80 # in an epoch
  validation_scenes: 8
  talkers: 1 # near the array, each with its reference
  noises: [6, 10] # sources around the room, [least, most]
  babble: [0, 5] # of those, background talkers; half of the scenes have none
  speed: [0.9, 1.1] # of each source
  used_mics: null # [least, most] of the array's, drawn for each batch; by default all
  stage: # Its array is array= or cue.mics, and by default the CHiME tablet.
    rt60: [0.2, 0.45]
    snr: [-4, 6]
    distance: [0.3, 0.6]
    azimuth: [-15, 15]

optimizer:
  _target_: torch.optim.AdamW
  lr: 2.0e-3
  betas: [0.9, 0.98]
  weight_decay: 0.0
recogniser_lr: 1.0e-5 # for one that is not frozen
warm_up: 0.1 # the share of the steps in which the rate rises; then it falls along a cosine

logger:
  _target_: lightning.pytorch.loggers.CSVLogger
  name: logs

trainer: # arguments of lightning.Trainer; add others with +trainer.NAME=VALUE
  max_epochs: 3
  devices: 1
  num_nodes: 1
  strategy: auto
  precision: 32-true
  gradient_clip_val: 1.0
  accumulate_grad_batches: 1
  log_every_n_steps: 10
