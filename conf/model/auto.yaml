# @package _global_
# A model that is sized for the run's length, the text and the machine. It implies recipe=quick.
defaults: [tiny@model, _self_]

auto: # the keys that are chosen for you; any that you set yourself is dropped from this list
  - model.layers
  - model.width
  - model.heads
  - model.ffn
  - model.vocab_size
  - model.context
  - batch_size
  - lr
  - adamw_lr
  - optim.muon.weight_decay
  - optim.adamw.weight_decay
  - softmax_samples
  - counts.neighbors
