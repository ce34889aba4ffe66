"""Objectives turn hidden states and targets into a loss. Each is a file. choose.py picks one."""
