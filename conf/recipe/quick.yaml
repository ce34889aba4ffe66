# @package _global_
# The soonest way to a loss, with a model that stock transformers and llama.cpp run: an LFM2.
defaults:
  - override /model: quick
  - override /optim: muon_small_batch
  - override /schedule: wsd_long_decay

lr: 0.009
adamw_lr: 0.005
decay_frac: 0.9
batch_size: 4
softmax_samples: 768
tf32: true
eval_every: 1000 # scoring the whole vocabulary can take as long as 100 steps

tokenizer:
  sample_bytes: 6_000_000 # so that the first step comes sooner

optim:
  groups:
    norms: { lr_scale: 4.0 }

counts:
  init: true
  induction_head: true
  neighbors: 16

model:
  rope_theta: 1_000_000 # so that part of a head hardly turns, which the induction head needs
  pattern: ca
  blocked_attention: true
  init_std: 0.008
  qk_norm: true
  tie_embeddings: false
