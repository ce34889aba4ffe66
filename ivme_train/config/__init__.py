"""The settings: their types and checks, what was asked for and what runs, and a run's identity."""
