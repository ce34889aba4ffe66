"""What a run keeps on disk, and how it starts again from there.

`folder.RunFolder` reads and writes a run's files, among them its checkpoints (`checkpoint.py`) and
its log (`log.py`). `start.decide` finds the checkpoint that a command goes on from, by the rule in
`history.py`, and `start.begin` then takes the folder to that point. `trained.py` opens a run's
model for sampling, scoring and export.
"""
