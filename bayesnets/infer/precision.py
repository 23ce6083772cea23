"""Name single precision as a suspect when a statistical model's fit to large numbers goes wrong."""

import torch

from bayesnets.infer.problem import Problem
from bayesnets.model.general.bound import GeneralModel
from bayesnets.model.symmetry import is_network

_LARGE = 1e4  # a count of this size has terms that round by a hundredth of a nat


def advice_on_precision(problem: Problem) -> str:
    """Return sentences to add to a complaint, or none."""
    model = problem.model
    if model.dtype == torch.float64 or is_network(model):
        return ""
    observed = [problem.some_rows.y]
    if isinstance(model, GeneralModel):
        observed = [each.value for each in model.first.observations.values()]
    sizes = [float(y.float().nan_to_num(0, 0, 0).abs().max()) for y in observed if y.numel()]
    if (largest := max(sizes, default=0)) < _LARGE:
        return ""
    return (
        f" The data reach {largest:.2g}, so rounding in single precision may be the cause: call "
        "torch.set_default_dtype(torch.float64) before you build the model."
    )
