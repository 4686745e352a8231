_target_: torchbss.priors.Speech
learn: false # whether to train its network
pretrained: true
causal: false # the network for streams
