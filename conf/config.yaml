# Every top-level setting with its default. The groups below add theirs, each from its own folder.
defaults:
  - _self_
  - model: tiny
  - optim: muon_tuned # sets lr, adamw_lr, decay_frac and the default warm-up
  - schedule: wsd
  - data: stdlib
  - recipe: null # model=auto makes it quick
  - override hydra/sweeper: trunk
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

lr_scale: 1.0 # multiplies every rate

# A run's length is one of the next four. With none of them it is 500 steps, and with init_from it
# is four epochs if that is shorter.
steps: null # optimizer steps
tokens: null # to train on
epochs: null # passes over the training text
minutes: null # of wall time, from the command's start to its exit, over all resumes
most_epochs: null # ends a run in minutes early, rather than repeat the text more often

batch_size: 16 # sequences per step, over all processes
micro_batch_size: null # most sequences in memory at once; null is as many as fit
seq_len: null # tokens per sequence; null is the model's context
inherit_seq_len: false # makes that null the length that init_from's model was trained with
grad_clip: 1.0 # limit on the global gradient norm; null turns it off
softmax_samples: null # tokens that each 256 positions score besides their targets; null is all of them
weight_average: false # true makes the model a running average of the weights, which needs no decay
seed: 0 # for the first weights and the order of the data
init_from: null # a run, or a Hugging Face name or folder, to start from
auto: null # the keys that are chosen for the text and the machine; model=auto lists them

device: auto # cpu, cuda or mps
precision: auto # fp32, bf16 or fp16; auto is bf16 where it is native, and fp16 on older GPUs
compile: auto # true or false; auto is true where there is a compiler, except for under 3 minutes on a GPU
threads: null # CPU threads; null is OMP_NUM_THREADS, or the cores available
deterministic: false # makes CUDA runs bit-exact too, at some cost in speed
tf32: false # lets a GPU round the inputs of fp32 products to TensorFloat-32, which is far quicker
cuda_graph: true # replays each step as one CUDA graph, where the model and optimizers allow it

out: null # the run's or sweep's folder; null is a new one under outputs/
dry_run: false # check everything, show the plan and stop
log_every: 10 # steps between training records; the first and last are always logged
stats: groups # layers adds the statistics of every parameter to each record
eval_every: auto # steps between validations; auto is 250, or 1000 with softmax_samples; null is only at the end
eval_from: auto # early validations at 1, 2, 3, 4, 6, 8... times this step; auto has them only with eval_every=auto
save_every: null # steps between checkpoints; null is only by time
save_minutes: 5 # minutes between checkpoints; null is only by steps
keep_checkpoints: 3 # the newest ones; the best, the last and that at the start of decay always stay
trackers: null # tensorboard, wandb or [tensorboard,wandb]

watch:
  prompts: null # texts to continue during training; for conversations, a user's messages
  tasks: null # lm-eval tasks, or folders of them, to score during training
  every: null # steps between those; null is only at the end
  limit: 100 # most examples of each task
  length: 60 # most tokens of each sample

tokenizer:
  name: null # bytes, a tokenizer.json or a Hugging Face name; null trains a BPE
  sample_bytes: 16_000_000 # most training text that the BPE learns from
  digits: false # true makes every digit a token of its own

counts: # of the training text's n-grams, which recipe=quick starts from
  init: false # start the embedding and the head from bigram counts
  induction_head: false # with init, also start with a head that copies from the window
  neighbors: 0 # positions with the same context whose next tokens join each target; 0 is off
  weight: 0.9 # their share of a target at the start
  fade_tokens: 400_000 # of training, or a quarter of an epoch if less, after which that share has halved
  sample_tokens: 8_388_608 # most training tokens that are counted

repeats: # regularisation that starts after the first epoch; these are its values after 8 epochs
  dropout: 0.0 # on top of model.dropout
  body_decay: 0.0 # weight decay of the body's matrices, summed over an epoch's steps
  table_decay: 0.0 # the same for the embedding and the head

hydra:
  output_subdir: null # a run's folder holds its own config.yaml
  job:
    chdir: false
