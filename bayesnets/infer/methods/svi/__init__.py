"""Variational inference: the ``method``, its Gaussian ``guides``, and a user's ``pyro_guide``."""
