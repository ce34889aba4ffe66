"""Which text is held out for validation."""
