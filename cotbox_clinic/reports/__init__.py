"""The Structured Report, the presentation state and the key image."""
