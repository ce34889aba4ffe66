"""Which tokens each step sees."""
