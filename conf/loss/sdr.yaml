sdr: 1.0
asr: 0.0 # the weight of the recogniser's own loss; above 0 it needs recogniser=
ctc: 0.0 # the same, but only for a CTC model
taps: 256 # of the filter that SDR forgives: 1 gives SI-SDR, and 512 BSS Eval's
