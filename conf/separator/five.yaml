_target_: torchbss.FIVE
n_iter: 4
tol: null
background: null # varying or steady; by default varying, and with a block steady
block: null # for a talker who moves, the frames in about half a second: 32
reference: null # the first good microphone
balance: 0.5
screen: true
