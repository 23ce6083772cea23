"""``Posterior``: a model and its draws."""
