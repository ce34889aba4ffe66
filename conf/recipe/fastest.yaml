# @package _global_
# All that we measured to shorten the way to a loss. llama.cpp cannot run it.
defaults:
  - override /model: shallow
  - override /optim: muon_small_batch
  - override /schedule: wsd_long_decay

batch_size: 8
softmax_samples: 512

tf32: true

model:
  init_std: 0.008
  qk_norm: true
  tie_embeddings: false
  activation: relu2
  mixing: 4
  ngrams: 3
