# @package _global_
# The optimizer of recipe=quick: muon_tuned for batches of about 2,000 tokens, and for an embedding
# that starts from the text's counts.
defaults: [muon_tuned, _self_]

lr: 0.009
adamw_lr: 0.0035
decay_frac: 0.0 # a constant rate
weight_average: true # which takes the place of a decay

optim:
  muon:
    momentum: 0.85
    ns_steps: 3
  groups:
    norms: { lr_scale: 4.0 }
