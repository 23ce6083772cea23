"""A Pyro function bound to data. The function, as Pyro runs it on all rows, is the definition.

``inputs`` and ``reading`` turn the user's arrays into tensors. ``replay`` runs the function at
given values, around its ``modules`` and their ``layers``, and scores an ``observation``. A first
run, ``discovery``, finds the ``sites``, their ``provenance`` and the ``structure``; ``shortcuts``
are then compared with the definition. ``bound`` holds all that, and ``density`` is its log density
over one flat vector. ``general`` binds the models that are not made of independent rows.
"""
