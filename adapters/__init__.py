"""One folder per model: its adapter.toml and any tuned weights."""
