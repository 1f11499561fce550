"""Between text and a model's tokens."""
