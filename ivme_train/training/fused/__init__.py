"""The transformer and the loss on a CPU's compiled kernels.

In a small model, most of a CPU's time goes into the many short operations between the matrix
products, and into calling them. runtime/cpp/ has one kernel for each branch of the residual stream
and for each loss. Nothing here is needed to understand the method: it computes what
model/transformer.py and training/losses/ compute, and the tests compare the two.
"""
