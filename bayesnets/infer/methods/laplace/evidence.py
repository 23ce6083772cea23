"""The marginal likelihood, and the prior precision and noise that maximise it (MacKay, 1992).

    log p(y) ≈ log p(y, θ*) + (size / 2) log 2π - ½ log det H

The mode stays where it is. Multiplying the prior's precision by α and the noise's scale by t turns
H into (data / t²) + α prior, so each trial costs one pass over the eigenvalues.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from bayesnets.compiler.derivatives import value_and_grad
from bayesnets.infer.methods.laplace.anatomy import Anatomy, run
from bayesnets.infer.methods.laplace.blocks import Subspace
from bayesnets.infer.methods.laplace.curvature import Curvature
from bayesnets.infer.methods.laplace.fisher import Fisher
from bayesnets.posterior.draws import FactoredNormal, Rotation

_WIDEST = 15.0  # bounds log α and log t


class Noise(NamedTuple):
    """The site that sets the noise: adding ``step * log t`` to it multiplies the scale by t.

    ``sites`` are all that shape the noise, such as Student's degrees of freedom.
    """

    name: str
    step: float
    sites: list[str]


def find_noise(anatomy: Anatomy) -> Noise | None:
    """Return the noise site, if one alone sets it: as a scale, a variance or a precision."""
    parameters = anatomy.fisher.parameters
    if not anatomy.fisher.has_noise_scale:
        return None
    scaling = anatomy.reaching([parameters["scale"]])
    sites = anatomy.reaching(value for name, value in parameters.items() if name != "loc")
    is_entangled = anatomy.has_factors or not set(sites).isdisjoint(
        anatomy.reaching([parameters["loc"]]) + anatomy.parents
    )
    if is_entangled or len(scaling) != 1:
        return None
    (name,), slopes = scaling, []
    for shift in (-1.0, 1.0):
        moved = anatomy.free | {name: anatomy.free[name] + shift}
        fisher = Fisher(run(anatomy.density, moved, anatomy.batch), anatomy.batch.weight)
        slopes.append((fisher.parameters["scale"] / parameters["scale"]).log().detach() / shift)
    least, most = map(float, torch.stack(slopes).aminmax())
    return Noise(name, 2 / (least + most), sites) if most - least < 1e-4 * abs(most) else None


@dataclass(frozen=True)
class Evidence:
    """The evidence as a function of ``factors``, which holds log α and log t."""

    anatomy: Anatomy
    theta: Tensor
    curvature: Curvature
    noise: Noise | None

    def __call__(self, factors: Tensor) -> Tensor:
        """Return the log evidence."""
        found, (log_alpha, log_t) = self.curvature, factors
        density, spectra = self.anatomy.density, found.tunable + found.apart
        index = torch.cat([s.index.flatten() for s in found.tunable])
        offsets = (self.theta - density.prior_mean)[index].double()
        square = density.prior_precision[index].double() @ offsets.square()
        log_joint = found.log_joint + 0.5 * (len(index) * log_alpha - square * log_alpha.expm1())
        if self.noise:
            log_joint = (
                log_joint - found.targets * log_t - 0.5 * found.misfit * (-2 * log_t).expm1()
            )
            log_joint = log_joint + self._noise_prior(log_t) - self._noise_prior(0 * log_t)
        pairs = zip(spectra, self._precisions(factors), strict=True)
        log_det = sum(spectrum.log_det + precision.log().sum() for spectrum, precision in pairs)
        return log_joint + 0.5 * (density.size * math.log(2 * math.pi) - log_det)

    def maximise(self, tunes_prior: bool) -> Tensor:
        """Return the best factors. Those that are not tuned stay at zero."""
        factors = self.theta.new_zeros(2, dtype=torch.float64)
        if not tunes_prior and not self.noise:
            return factors

        def loss(point: np.ndarray) -> tuple[float, np.ndarray]:
            value, gradient = value_and_grad(self, factors.new_tensor(point))
            return -float(value), -gradient.cpu().numpy()

        bounds = [(-_WIDEST, _WIDEST) if on else (0, 0) for on in (tunes_prior, self.noise)]
        from scipy.optimize import minimize  # slow to import

        return factors.new_tensor(minimize(loss, [0.0, 0.0], jac=True, bounds=bounds).x)

    def leverage(self, factors: Tensor) -> float:
        """Return the number of parameters that the data determine, for each target."""
        pairs = zip(self.curvature.tunable, self._precisions(factors), strict=False)
        determined = sum((1 - factors[0].exp() * s.prior / total).sum() for s, total in pairs)
        return float(determined / self.curvature.targets)

    def gaussian(self, factors: Tensor) -> FactoredNormal:
        """Return the approximation under these factors. Its draws come in mirrored pairs."""
        mean, scale = self.theta.clone(), torch.empty_like(self.theta)
        if self.noise:
            mean[self.anatomy.density.slices[self.noise.name]] += self.noise.step * factors[1]
        spectra, rotations, deflation = self.curvature.tunable + self.curvature.apart, [], None
        for spectrum, precision in zip(spectra, self._precisions(factors), strict=True):
            index, basis, spread = spectrum.index, spectrum.basis, precision.rsqrt()
            if isinstance(basis, Rotation):
                rotations.append(Rotation(index, basis.left.to(mean), basis.right.to(mean)))
            elif isinstance(basis, Subspace):
                removed = (1 - spread / spread[-1])[: basis.axes.shape[1]]
                deflation = mean.new_zeros(len(mean), len(removed))
                deflation[index] = (basis.axes * removed.sqrt()).to(mean)
                spread = basis.spread * spread[-1]
            scale[index] = spread.to(mean)
        return FactoredNormal(mean, scale, rotations=rotations, mirrored=True, deflation=deflation)

    def _precisions(self, factors: Tensor) -> list[Tensor]:
        alpha, t = factors.exp()
        tuned = [s.data / t**2 + alpha * s.prior for s in self.curvature.tunable]
        return tuned + [s.data + s.prior for s in self.curvature.apart]

    def _noise_prior(self, log_t: Tensor) -> Tensor:
        assert self.noise is not None
        density, (name, step, _) = self.anatomy.density, self.noise
        prior = density.model.shortcuts.fixed_priors.get(name)
        if prior is None:
            return 0 * log_t
        free = density.split(self.theta)[name].double() + step * log_t
        transform = torch.distributions.biject_to(prior.support)
        value = transform(free)
        return prior.log_prob(value).sum() + transform.log_abs_det_jacobian(free, value).sum()
