"""`--html`: one self-contained page that shows what was done to a recording or a corpus."""
