# @package _global_
# The baseline: AdamW on everything, with its rates and its schedule tuned on the tiny model.
defaults: [muon_hybrid, _self_]

lr: 2e-3
adamw_lr: null
decay_frac: 0.6

optim:
  main: adamw
  adamw:
    betas: [0.8, 0.99]
  groups:
    embedding: { lr_scale: 5.0 }
    attention: { optimizer: adamw }
    mlp: { optimizer: adamw }
    convolution: { optimizer: adamw }
    taps: { lr_scale: 10.0 }
    norms: { lr_scale: 10.0, weight_decay: 0.0 }
