# @package _global_
# For init_from: small steps that keep what a model knows. docs/chat.md has the measurements.
defaults:
  - override /schedule: wsd_long_decay

lr: 5e-4
adamw_lr: 5e-4
batch_size: 8
inherit_seq_len: true

optim:
  muon:
    momentum: 0.85
    scale: adamw_rms # so that one rate suits the body and the rest
  adamw:
    weight_decay: 0.0
