_target_: torchbss.AuxIVA
n_iter: 40
tol: null
update: ip2 # or ip; or iss, with one source per microphone
n_src: null # one per microphone
reference: null # the first good microphone
balance: 0.5
screen: true
