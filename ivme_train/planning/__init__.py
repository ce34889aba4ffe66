"""Turns a `Config`, which may leave choices open, into a `Run`, which leaves none.

resolve       makes every choice, with the help of the modules below
sources       opens the text, the tokenizer and the parent model, each once
this_machine  measures this host
sizing        chooses the model, the batch and the rates for model=auto
lengths       turns tokens, epochs and minutes into steps
cost, memory  estimate a run's FLOPs, seconds and bytes
plan          reports those estimates for `ivme-train plan`, without preparing the text
"""
