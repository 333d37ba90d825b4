"""Frozen models that implement the grounder and answerer protocols, and their caches."""
