"""The language model.

Start with transformer.py, which defines the İvme transformer from top to bottom, with attention.py,
dropout.py and cache.py as its parts. protocol.py says what training needs of any model, build.py
makes one from its config, count_init.py computes better first weights from the text, and size.py
counts parameters and FLOPs.
"""
