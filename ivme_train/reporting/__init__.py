"""Shows what the other packages do: the live display, the leaderboard, the HTML page and trackers.

Nothing here changes a run. The terminals are listeners, and the reports read run folders.
"""
