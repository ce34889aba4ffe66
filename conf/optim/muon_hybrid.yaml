# @package _global_
# The İvme recipe: Muon on the body's matrices and AdamW on the rest. The other options of this
# group start from this file.
lr: 0.02 # Muon's peak rate
adamw_lr: 3e-4 # peak rate of the AdamW groups
decay_frac: 0.2 # final share of the run spent decaying

schedule:
  default_warmup: 100 # steps, where warmup is null

optim:
  main: muon # the optimizer that lr belongs to
  muon:
    momentum: 0.95 # share of the momentum kept each step
    nesterov: true # look one step ahead along the momentum
    ns_steps: 5 # Newton-Schulz steps
    weight_decay: 0.0 # decoupled
    scale: shape # sqrt(max(1, rows / cols)); adamw_rms is 0.2 sqrt(max(rows, cols))
    normalize_rows: false # even out the rows of the update (NorMuon)
    coefficients: quintic # of Newton-Schulz; polar_express, or a list with [a, b, c] for each step
    cautious_decay: false # decay a weight only where its update also moves it towards zero
    momentum_warmup: 0 # steps over which the momentum rises to its value, from 0.1 below it
    _target_: null # your own subclass of ivme_train.Muon
  adamw:
    betas: [0.9, 0.95] # for the mean and the mean square of the gradient
    eps: 1e-8 # added to the root mean square
    weight_decay: 0.1 # decoupled
  custom: {} # your own, as {NAME: {_target_, lr, other arguments}}
  groups: # the last rule that matches a parameter wins
    embedding:
      match: ["embed.*", "lm_head.*"] # globs on parameter names
      ndim: null # only tensors with this many dimensions
      optimizer: adamw # muon, adamw, frozen or a name in custom
      lr_scale: 1.0 # multiplies the optimizer's rate
      weight_decay: null # null is the optimizer's own
    attention: { match: "blocks.*.attn.*", ndim: 2, optimizer: muon, lr_scale: 1.0, weight_decay: null }
    mlp: { match: "blocks.*.mlp.*", ndim: 2, optimizer: muon, lr_scale: 1.0, weight_decay: null }
    norms: { match: "*norm.*", ndim: 1, optimizer: adamw, lr_scale: 1.0, weight_decay: null }
    # A model without these parts passes over their rules.
    convolution: { match: "blocks.*.conv.*", ndim: 2, optimizer: muon, lr_scale: 1.0, weight_decay: null }
    taps: { match: "*.taps.weight", optimizer: adamw, lr_scale: 2.0, weight_decay: 0.0 }
