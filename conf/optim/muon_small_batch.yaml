# @package _global_
# muon_tuned, for batches of about 2,000 tokens.
defaults: [muon_tuned, _self_]

lr: 0.014
adamw_lr: 0.01

optim:
  muon:
    momentum: 0.85
    ns_steps: 3
