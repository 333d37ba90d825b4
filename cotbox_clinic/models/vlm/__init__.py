"""Vision-language models as grounder and answerer."""
