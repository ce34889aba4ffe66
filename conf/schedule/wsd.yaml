# @package _global_
# Warm-up, a stable phase at the peak rate, then decay.
warmup: null # steps of linear warm-up; null is default_warmup, or a fifth of steps if less
decay_frac: 0.2 # final share of the run spent decaying

schedule:
  name: wsd # or cosine
  decay_shape: linear # sqrt (1 - sqrt) or cosine
  final_lr_ratio: 0.0 # where the decay ends, as a share of the peak rate
  custom: {} # {_target_, arguments} of a function of step and steps, which gives the multiplier
  default_warmup: 100 # see warmup
