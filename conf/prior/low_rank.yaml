_target_: torchbss.priors.LowRank
rank: 2
floor: 1.0e-2
