"""Searches for the best rates with short trials, and then trains the winner."""
