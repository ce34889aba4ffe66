"""The commands as functions. Python callers and the `ivme-train` command both come through here.

Each function checks its input, hands the work to the layers below, and chooses who shows it. Bad
input raises `InputError`, and a failure raises `IvmeError`.
"""
