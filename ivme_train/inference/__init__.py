"""Uses a trained model: sampling, chat, `eval`, `score` and lm-eval's benchmarks.

All the scoring here goes through the loop in training/scoring.py, as validation does.
"""
