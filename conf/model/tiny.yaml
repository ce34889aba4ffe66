# 1,377,408 parameters. The other presets start from this file.
layers: 4 # transformer blocks
width: 128 # of the residual stream
heads: 4 # query heads
kv_heads: null # key and value heads; null is as many as heads
head_size: null # null is width / heads
ffn: 384 # hidden width of the MLP
vocab_size: 4096 # of the trained BPE; a given tokenizer decides it instead
context: 256 # longest sequence
rope_theta: 10000 # base of the rotary frequencies
rope_scaling: null # Llama 3's: [factor, low factor, high factor, original context]
norm_eps: 1e-6 # added to RMSNorm's mean square
tie_embeddings: true # the output head is the embedding table
qk_norm: false # RMSNorm on each head's queries and keys
xsa: false # exclusive self-attention (arXiv:2603.09078)
init_std: 0.02 # deviation of the first weights
pattern: a # of the layers, repeated: a is attention, and c a convolution
dropout: 0.0 # share of the embedding and of each layer's output that training drops
logit_softcap: null # keeps the logits within this bound, by a tanh
_target_: null # your own subclass of ivme_train.Model, in place of the İvme transformer
arguments: {} # further ones for its constructor
