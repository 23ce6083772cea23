"""Turn a tape of ATen operations into a JAX function.

``rules`` holds one small function for each operation, ``registry`` the table that finds them,
and ``interpreter`` the walk along the tape.
"""

from bayesnets.compiler.lowering.interpreter import lower
from bayesnets.compiler.lowering.registry import jax_dtype

__all__ = ["jax_dtype", "lower"]
