"""From files to batches of tokens, in four stages.

read      paths to a stream of cleaned documents or conversations, in pieces of bounded size
split     a first reading, which hashes the text and chooses what is held out for validation
tokenize  a trained or given tokenizer turns the pieces into memory-mapped files of tokens
batch     the windows of a step, as a pure function of the seed, the step and the weights

prepare.py runs the first three once for each source and caches the result, a `Dataset`.
portable.py writes a `Dataset` as a folder that trains on another machine.
"""
