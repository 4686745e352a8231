model:
  _target_: torchbss.asr.Whisper
  name: openai/whisper-base # or a folder
  language: en
  tokens_per_second: null # ends a transcript that repeats itself; 5 suits English
frozen: true
