"""The rules, by theme. Each follows torch at ties, at kinks and at infinities."""

from bayesnets.compiler.lowering.rules import (  # noqa: F401
    activations,
    arithmetic,
    indexing,
    layers,
    linalg,
    reductions,
    shapes,
)
