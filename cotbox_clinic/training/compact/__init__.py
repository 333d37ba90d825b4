"""Training the compact model's parts."""
