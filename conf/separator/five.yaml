_target_: torchbss.FIVE
n_iter: 4
tol: null
background: varying # or steady
reference: null # the first good microphone
balance: 0.5
screen: true
