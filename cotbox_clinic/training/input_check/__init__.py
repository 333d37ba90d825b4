"""Training and evaluating the input check."""
