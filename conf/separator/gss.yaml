_target_: torchbss.GSS
em_iterations: 10
taps: 10 # of WPE; 0 leaves it out
delay: 2
reference: null # the first good microphone
screen: true
