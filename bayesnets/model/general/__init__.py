"""Any Pyro function, called with any arguments. Rows are something that a model may lack.

``arguments`` closes the function over a call. ``replay`` runs it with any number of observed sites,
``enumeration`` sums its discrete latents out, and ``bound`` is the inspected whole.
"""
