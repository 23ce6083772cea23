"""The coordinates that a chain moves in. These functions take arrays of torch, JAX or NumPy."""

from collections.abc import Sequence
from typing import Any, TypeVar

# With a ``(centre, scale)`` a chain starts and moves in z, where ``theta = centre + scale @ z``.
# A ``scale`` with one axis stands for a diagonal matrix. With an empty frame, z is theta. It is
# part of the chain's state, so that a checkpoint keeps it.
Frame = Sequence[Any]
Array = TypeVar("Array")


def position(frame: Frame, z: Array) -> Array:
    """Return the ``theta`` of a chain's coordinates."""
    if not frame:
        return z
    centre, scale = frame
    return centre + (scale @ z if scale.ndim == 2 else scale * z)


def in_frame(frame: Frame, slope: Array) -> Array:
    """Turn a gradient with respect to ``theta`` into one with respect to z."""
    if not frame:
        return slope
    _, scale = frame
    return slope @ scale if scale.ndim == 2 else slope * scale
