sdr: 0.0
asr: 1.0 # needs recogniser=
ctc: 0.0
taps: 256
