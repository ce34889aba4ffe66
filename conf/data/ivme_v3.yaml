# The mixture of İvme v3, in percent, from third-party summaries of its model card. They name the
# datasets but not the files. Each source is read as far as its share of the run's tokens needs.
defaults: [stdlib, _self_]

sources:
  fineweb_edu:
    path: hf://datasets/HuggingFaceFW/fineweb-edu/sample/100BT/*.parquet
    weight: 46.67
  dclm:
    path: hf://datasets/mlfoundations/dclm-baseline-1.0/global-shard_01_of_10/*/*.jsonl.zst
    weight: 27.78
  finewiki:
    path: hf://datasets/HuggingFaceFW/finewiki/data/enwiki/*.parquet
    weight: 8.89
  finemath:
    path: hf://datasets/HuggingFaceTB/finemath/finemath-3plus/*.parquet
    weight: 7.78
  cosmopedia:
    path: hf://datasets/HuggingFaceTB/smollm-corpus/cosmopedia-v2/*.parquet
    weight: 5.56
  simplestories:
    path: hf://datasets/SimpleStories/SimpleStories/data/train-*.parquet
    text_field: story
    weight: 3.32
