_target_: torchbss.priors.Smoothed
bins: 33
blend: 0.4
floor: 1.0e-2
