_target_: torchbss.NGIVA
n_iter: 100
tol: null
step_size: null # one that suits the variant
reference: null # the first good microphone
start_filter: delay_and_sum # or mpdr
balance: 0.5
screen: true
momentum: 0.9
