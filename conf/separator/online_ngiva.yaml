_target_: torchbss.OnlineNGIVA
n_src: null # one per microphone
step_size: null # one that suits the frame length
smoothing: 0.5
masking: 0.0
reference: 0
