# @package _global_
# The baseline: AdamW on everything, tuned as docs/benchmarks.md describes.
defaults: [muon_hybrid, _self_]

lr: 2e-3
adamw_lr: null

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
