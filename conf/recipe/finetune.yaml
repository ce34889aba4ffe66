# @package _global_
# For init_from: small steps that keep what a model knows.
defaults:
  - override /optim: muon_hybrid

lr: 5e-4
adamw_lr: 5e-4
decay_frac: 0.7
batch_size: 8
inherit_seq_len: true

schedule:
  default_warmup: 10

optim:
  muon:
    momentum: 0.85
    scale: adamw_rms # so that one rate suits the body and the rest
  adamw:
    weight_decay: 0.0
