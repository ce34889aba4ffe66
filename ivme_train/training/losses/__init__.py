"""The training losses, which turn hidden states and targets into a number and its gradient.

objective.py says what a loss must offer, and chooses the one that a run asks for: the exact
cross_entropy.py, or sampled_softmax.py, whose targets may be those of soft_targets.py.
"""
