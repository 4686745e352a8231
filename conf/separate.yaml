defaults:
  - enhance
  - _self_

meeting: # for separator=speech and gss, which find the talkers and their turns
  talkers: null # how many there are; by default they are counted
  corpus: null # kaldi or lhotse, to list the turns as a corpus too
