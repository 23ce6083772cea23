"""A Pyro function bound to data."""
