"""The hash chain: appending, verification and checkpoints."""
