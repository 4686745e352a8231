# As without Hydra: only warnings, and on standard error, since standard output may carry audio.
version: 1
root:
  level: WARNING
  handlers: []
disable_existing_loggers: false
