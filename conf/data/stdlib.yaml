# The source of Python's standard library, until data.path names other text.
path: null # a file, folder, glob or hf://datasets/ address, or a list of them
val_path: null # the same for validation; null holds out part of data.path
sources: {} # a mixture in place of path: {NAME: {path, weight, decay_weight, other reading keys}}
format: null # text, jsonl, json, csv, tsv, parquet, arrow or tokens; null goes by the extension
text_field: null # the field or column with the text, or a dotted path; null is text
prefer_conversations: null # reads a conversation as one even if its record has the text field; null is true unless you name text_field
encoding: utf-8 # of the files
separator: null # splits a text file into documents; null is one document a file
max_bytes: null # stop after this much of data.path's text; null reads it all
val_fraction: 0.02 # share held out when there is no val_path
val_max_bytes: 2_000_000 # about the most that is held out
shift_windows: false # cuts the training windows elsewhere in each epoch
special_tokens: false # true reads the tokenizer's special tokens in the text as themselves
token_bits: null # 16, 32 or 64, of token files without a header; null goes by their ids
