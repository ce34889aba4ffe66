"""Turns the paths that a user names into a stream of cleaned documents.

listing.py     paths to files, on disk or on the Hub (hub.py), without the notes (layout.py), other
               splits (splits.py) and ignored files (gitignore.py) among them
corpus.py      files to cleaned pieces of text, without secrets and encoded data (screening.py)
formats.py     one file to documents, once it is decompressed or unpacked (containers.py)
fields.py      one record (records.py, tables.py) to its text or its conversation (conversations.py)
shards.py      token files that another tool wrote, which need none of the steps after listing
"""
