# @package _global_
# Small steps that keep what a model knows. Muon's updates are scaled to the size of AdamW's.
defaults: [muon_hybrid, _self_]

lr: 5e-4
adamw_lr: 5e-4

optim:
  muon:
    momentum: 0.85
    scale: adamw_rms
  adamw:
    weight_decay: 0.0
