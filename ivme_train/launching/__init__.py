"""Takes a config to a finished run: locks the folder, resolves, decides the start and trains."""
