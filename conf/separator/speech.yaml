_target_: torchbss.SpeechExtractor
n_iter: 2
least_gain: 0.25 # of the post-filter; 0 takes out most noise
reference: null # the first microphone that hears the talker
screen: true
