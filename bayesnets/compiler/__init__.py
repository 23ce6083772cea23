"""From a pure torch function to an XLA program. No other folder imports JAX.

``tracing`` records the function as a tape, ``lowering`` turns the tape into JAX, and ``xla`` caches
and checks the programs. ``derivatives`` differentiates in ways that the tape can follow.
"""
