"""Turn a tape of ATen operations into a JAX function.

``rules`` holds one small function for each operation, ``registry`` the table that finds them,
and ``interpreter`` the walk along the tape.
"""

from bayesnets.compiler.lowering.arrays import to_jax, to_torch
from bayesnets.compiler.lowering.interpreter import lower

__all__ = ["lower", "to_jax", "to_torch"]
