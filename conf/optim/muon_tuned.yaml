# @package _global_
# Muon and AdamW for batches of about 4,000 tokens, tuned as docs/benchmarks.md describes.
defaults: [muon_hybrid, _self_]

lr: 0.02
adamw_lr: 0.015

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
