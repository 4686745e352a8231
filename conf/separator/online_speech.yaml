_target_: torchbss.OnlineSpeechExtractor
least_gain: 0.25 # of the post-filter; at 1 there is none
reference: 0
