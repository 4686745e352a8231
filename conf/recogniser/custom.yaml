# A module of your own. A CTC model goes from (wave, lengths) to (logits, lengths), and has tokens.
# Any other has no tokens, but the methods loss(wave, lengths, texts) and transcribe(wave, lengths).
model:
  _target_: ???
tokens: null # by default model.tokens
blank: null # by default model.blank, or else 0
frozen: true
