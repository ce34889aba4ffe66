"""The optimizers and the learning-rate schedule.

muon.py is Muon's update, and newton_schulz.py the orthogonalisation inside it. groups.py divides a
model's parameters into groups, and hybrid.py steps each group with Muon, AdamW or one of the user's
optimizers (custom.py). schedule.py gives the rate of each step, and statistics.py measures what a
step did. library.py offers the same split for other people's training loops.
"""
