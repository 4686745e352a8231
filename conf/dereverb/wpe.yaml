_target_: torchbss.WPE
taps: 5
delay: 3
n_iter: 3
floor: 1.0e-4
