"""``Predictive``: one likelihood for each draw and row, and the ``families`` that summarise it."""
