"""Run a pure step many times.

``data`` and ``feed`` serve batches and noise from ``seeds``. ``runner`` picks an engine for the one
``loop``, which ``workers`` spreads over processes and ``checkpoint`` keeps on disk. ``loaders``
reads a DataLoader. ``probes`` tell an edited model from rounding, within the data's ``extent``.
"""
