"""From paths to a stream of documents."""
