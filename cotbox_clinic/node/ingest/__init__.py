"""From received instances to complete studies, and their removal."""
