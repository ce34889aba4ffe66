"""Trains a model, from a batch to a checkpoint.

Start with trainer.py. Its `train_step` takes a batch from batch.py, has gradients.py run the model
and one of the losses/ on it, and updates the weights. Its `train` repeats that, and between steps
it scores held-out text (validation.py, scoring.py), writes the log and saves
checkpoints (checkpointer.py).
"""
