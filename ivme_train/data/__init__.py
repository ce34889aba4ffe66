"""From files to batches of tokens, in four stages.

read      turns paths into a stream of cleaned documents or conversations, in bounded pieces
split     hashes the text, chooses what is held out for validation, and records that choice
tokenize  turns the pieces into memory-mapped files of tokens, with a trained or given tokenizer
batch     gives the windows of a step, as a pure function of the seed, the step and the weights

Start at prepare.py, which runs the first three once for each source and caches the result, a
`Dataset`. portable.py writes a `Dataset` as a folder that trains on another machine.
"""
