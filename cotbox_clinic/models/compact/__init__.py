"""Small networks over SmolVLM's frozen patch features: the compact model's grounder, and its answer prior."""
