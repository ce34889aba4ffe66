# @package _global_
# Warm-up, a stable phase at the peak rate, then decay. decay_frac and schedule.default_warmup come
# with the optimizer, because their best values depend on it.
warmup: null # steps of linear warm-up; null is schedule.default_warmup, or a fifth of steps if less

schedule:
  name: wsd # or cosine
  decay_shape: linear # sqrt (1 - sqrt) or cosine
  final_lr_ratio: 0.0 # where the decay ends, as a share of the peak rate
  custom: {} # {_target_, arguments} of a function of step and steps, which gives the multiplier
