"""Warn when a classifier is asked about values wildly unlike those that it was fitted on.

A regression's spread grows out there. A classifier's draws may all agree, and then nothing in the
prediction shows that it rests on a code for a missing value, or on the wrong units.
"""

import numpy as np
import torch

from bayesnets.errors import warn
from bayesnets.model.inputs import Inputs, Schema, label_of
from bayesnets.runtime.extent import Extent

_FAR = 20  # widths of the training range, beyond either of its ends


def warn_of_wild_values(x: Inputs, extent: Extent, schema: Schema) -> None:
    """Name the first such value. Integers are left alone, as they may be indices."""
    for key, part in (x if isinstance(x, dict) else {"": x}).items():
        known = extent["x"].get(key)
        if not (known and part.is_floating_point() and part.numel()):
            continue
        low, high = np.array(known["low"]), np.array(known["high"])
        if part.shape[1:] != low.shape:  # images and sequences have one range for all entries
            low, high = low.min(keepdims=True), high.max(keepdims=True)
        if not (widths := high - low).any():
            continue
        # A narrow range says little: it may be a corner pixel's, or come from an update on one row.
        margin = _FAR * widths.clip(min=max(np.median(widths[widths > 0]), 1))
        least, most = (torch.as_tensor(end).to(part) for end in (low - margin, high + margin))
        wild = (part < least) | (part > most)
        if rows := int(wild.reshape(len(part), -1).any(1).sum()):
            place = np.unravel_index(int(wild.flatten().byte().argmax()), part.shape)
            column, names = int(place[-1]) % len(low), schema.fields[key].columns
            where = f", column {names[column] if names else column!r}," * (len(low) > 1)
            warn(
                f"Row {place[0]}{where} of {label_of(key)} holds {float(part[place]):.6g}, where "
                f"the training rows lie between about {low[column]:.3g} and {high[column]:.3g}. "
                f"On such rows ({rows} of {len(part)}), a classifier may be sure for no reason. "
                "Check the units, and look for codes that stand for missing values."
            )
            return
