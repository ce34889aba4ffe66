# @package _global_
# The best optimizer and schedule for the plain İvme shapes. docs/benchmarks.md has the ablation.
defaults:
  - override /optim: muon_tuned
  - override /schedule: wsd_long_decay

tf32: true

model:
  qk_norm: true
