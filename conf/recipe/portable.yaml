# @package _global_
# The best that stock transformers and llama.cpp run: an LFM2.
defaults:
  - override /model: shallow
  - override /optim: muon_small_batch
  - override /schedule: wsd_long_decay

batch_size: 8
softmax_samples: 512

tf32: true

model:
  pattern: ca
  init_std: 0.008
  qk_norm: true
  tie_embeddings: false
