"""Listeners only: the terminal, HTML reports and trackers."""
