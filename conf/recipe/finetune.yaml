# @package _global_
# For init_from. docs/chat.md has the measurements.
defaults:
  - override /optim: muon_finetune
  - override /schedule: wsd_long_decay

batch_size: 8
inherit_seq_len: true
