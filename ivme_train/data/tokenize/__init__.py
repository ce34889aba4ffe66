"""From documents to files of tokens."""
