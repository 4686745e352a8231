_target_: torchbss.OnlineAuxIVA
n_src: null # one per microphone
forgetting: 0.995
reference: 0
