"""What a run keeps on disk, and where it starts."""
