"""Hugging Face models in, and our models out.

In: loading.py asks transformers for a model, pretrained.py makes it the parent of a fine-tune, and
adapter.py runs transformers' own modules. Out: export.py writes a folder (export_hf.py) or a GGUF
(export_gguf.py), each with a model card, and export_check.py loads that again to compare it.
stock.py maps the İvme transformer onto Llama, Qwen3 and LFM2, and remote_code.py covers the rest.
"""
