_target_: torchbss.OnlineAuxIVA
n_src: null # one per microphone
forgetting: 0.992
masking: 0.3
reference: 0
