# @package _global_
# 24,956,480 parameters: the shape of İvme v3, as third-party summaries of its model card give it.
# They also name XSA, which we could not confirm. model.xsa=true adds it, and gives up GGUF.
defaults: [tiny@model, _self_]

model:
  layers: 16
  width: 320
  heads: 8
  ffn: 864
  qk_norm: true
  vocab_size: 16000
  context: 1024

tokenizer:
  digits: true
