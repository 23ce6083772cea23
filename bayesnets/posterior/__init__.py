"""``Posterior``: a model, and a table of draws that are each one whole function.

``draws`` holds what a method returns. ``function`` is one draw as a pure function of the rows,
``prediction`` maps it over draws and rows, and ``binding`` keeps the inspected model between calls.
``general`` and ``simulation`` serve the models that have no rows. ``inference_data`` carries a
posterior to ArviZ, and ``groups`` to files, where a ``fingerprint`` guards it. ``checks`` say
whether a fit can be trusted, and ``wild_values`` whether new rows are beyond its reach.
"""
