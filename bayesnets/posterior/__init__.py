"""``Posterior``: a model, and a table of draws that are each one whole function.

``draws`` holds what a method returns. ``function`` is one draw as a pure function of the rows,
``prediction`` maps it over draws and rows, and ``binding`` keeps the inspected model between calls.
``groups`` carries a posterior to ArviZ and to files, where a ``fingerprint`` guards it.
"""
