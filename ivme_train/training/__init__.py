"""The loop, one step of it, validation and health."""
