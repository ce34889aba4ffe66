# The shape of recipe=quick, for a few minutes on a CPU.
defaults: [tiny, _self_]

layers: 2
heads: 2 # wide ones, because the induction head matches on half of a head
ffn: 256
vocab_size: 16384 # whole words, whose spelling the network then need not learn
context: 512 # which gives it more to copy from
