_target_: torchbss.OGIVE
n_iter: 100
tol: null
block: null # for a talker who moves, the frames in about half a second: 64
step_size: null # one that suits the variant
learn_steps: false # whether training gives each iteration its own
reference: null # the first good microphone
start_filter: null # delay_and_sum or mpdr; by default one that suits the preconditioner
balance: 0.5
screen: true
