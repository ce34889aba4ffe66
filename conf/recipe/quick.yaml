# @package _global_
# The soonest way to a loss, with a model that stock transformers and llama.cpp run: an LFM2.
defaults:
  - override /model: quick
  - override /optim: quick

batch_size: 4
softmax_samples: 768
weight_average: true
tf32: true
log_every: 50 # measuring an update takes a third of a step

tokenizer:
  sample_bytes: 6_000_000 # so that the first step comes sooner

counts:
  init: true
  induction_head: true
  neighbors: 16

data:
  shift_windows: true

repeats:
  dropout: 0.08
  body_decay: 0.1
  table_decay: 1.2

model:
  rope_theta: 1_000_000 # so that part of a head hardly turns, which the induction head needs
  pattern: ca
  init_std: 0.008
  qk_norm: true
  tie_embeddings: false
