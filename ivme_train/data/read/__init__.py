"""Turns the paths that a user names into a stream of cleaned documents.

listing.py     paths to files, on disk or on the Hub (hub.py), sorted by their names (layout.py)
corpus.py      files to cleaned pieces of text, with a count of what was skipped
formats.py     one file to documents, once it is decompressed or unpacked (containers.py)
fields.py      one record (records.py, tables.py) to its text or its conversation (conversations.py)
shards.py      token files that another tool wrote, which need none of the steps after listing
"""
