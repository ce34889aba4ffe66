"""The transformer and the loss on a CPU's compiled kernels.

In a small model, most of a CPU's time goes into the many short operations between the matrix
products. runtime/kernels.cpp fuses them, operations.py wraps each kernel for autograd, and
transformer.py puts them together. Nothing here is needed to understand the method: it computes what
model/transformer.py and training/losses/ compute, and the tests compare the two.
"""
