"""Runs the jobs of a sweep, and trains the steps that they share only once."""
