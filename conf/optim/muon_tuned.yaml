# @package _global_
# The default: Muon and AdamW, tuned for short runs with batches of about 4,000 tokens. A short
# warm-up and a long decay suit them.
defaults: [muon_hybrid, _self_]

lr: 0.02
adamw_lr: 0.015
decay_frac: 0.7

schedule:
  default_warmup: 10

optim:
  muon:
    momentum: 0.8
    weight_decay: 0.05
    normalize_rows: true
  adamw:
    betas: [0.8, 0.99]
    weight_decay: 0.05
  groups:
    norms: { lr_scale: 6.0, weight_decay: 0.0 }
