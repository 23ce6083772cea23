"""The Gaussian at a mode, from gradients alone."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from bayesnets.compiler.frames import in_frame, position

_ROUNDS, _ITERATIONS, _PAIRS = 6, 150, 8
# Nats for each latent by which the density may fall faster than its Gaussian: at any mode, and at
# a central one, which is also near the mass, as a mean square of standard deviations.
_ROUGH, _CLOSE, _DRIFT = 100.0, 2.0, 0.25
_WELL = 3.0  # nats below a mode, at which a point belongs to another

# From a point to the negative log density and its gradient. Where the model fails, it is infinite.
Potential = Callable[[np.ndarray], tuple[float, np.ndarray]]


@dataclass(frozen=True, eq=False)
class Mode:
    """Where a descent ended, and the Gaussian there. It ``is_central`` if the mass lies around it.

    ``scale`` is a root of the covariance, or the diagonal of one.
    """

    centre: np.ndarray
    scale: np.ndarray
    log_mass: float
    is_central: bool

    def distance(self, point: np.ndarray) -> float:
        """Return how many standard deviations a point is from the centre."""
        offset, scale = point - self.centre, self.scale
        return math.hypot(*(np.linalg.solve(scale, offset) if scale.ndim == 2 else offset / scale))

    def holds(self, point: np.ndarray, potential: Potential) -> bool:
        """Tell whether a descent to this point would end here, rather than in a narrow well."""
        return self.distance(point) < 1 and potential(point)[0] > potential(self.centre)[0] - _WELL


def find_mode(
    potential: Potential,
    centre: np.ndarray,
    known: list[Mode],
    scale: np.ndarray | None = None,
    *,
    generator: np.random.Generator,
    precision: float,
) -> Mode | None:
    """Descend and measure the curvature by turns, each time in the coordinates of the last.

    Return None if no Gaussian fits where that ends. ``precision`` is that of the model's numbers.
    """
    size, value, has_arrived = len(centre), math.inf, False
    scale = np.eye(size) if scale is None else scale
    for _ in range(_ROUNDS):
        centre = descend(potential, centre, scale, _ITERATIONS)
        if same := [mode for mode in known if mode.holds(centre, potential)]:
            return same[0]
        before, (value, slope) = value, potential(centre)
        if value == math.inf:
            break
        axes, curvature = _curvature(potential, centre, scale)
        if not np.isfinite(curvature).all():
            break
        eigenvalues, vectors = np.linalg.eigh(curvature)
        scale = axes @ vectors / np.sqrt(np.abs(eigenvalues).clip(1e-5))
        # Rounding hides smaller eigenvalues. A kink, as of a Laplace prior, leaves some slope.
        has_arrived = eigenvalues[0] > 1e-3 and np.mean((slope @ scale) ** 2) < 0.25
        if has_arrived or (value > before - 0.01 and eigenvalues[0] < -1e-3):
            break
    # A funnel has no bottom, but a descent ends where rounding takes over.
    rounding = precision * np.abs(centre) + 1e-15
    is_resolved = has_arrived and (np.abs(np.linalg.inv(scale)) @ rounding).max() < 0.3
    if not (is_resolved and _bends_on_every_axis(potential, centre, scale)):
        return None
    noise = generator.normal(size=(_PAIRS, size))
    noise = np.r_[noise, -noise]
    values, slopes = map(np.array, zip(*map(potential, centre + noise @ scale.T), strict=True))
    misfit = np.median(values - value - np.square(noise).sum(1) / 2) / size
    # Over opposite draws a Gaussian's slopes cancel. What is left points to the mass.
    drift = np.square(slopes.mean(0) @ scale).mean()
    log_mass, is_central = np.linalg.slogdet(scale)[1] - value, misfit < _CLOSE and drift < _DRIFT
    mode = Mode(centre, nearest_to_the_axes(scale), log_mass, is_central)
    return mode if misfit < _ROUGH else None


def descend(
    potential: Potential,
    centre: np.ndarray,
    scale: np.ndarray,
    evaluations: int,
    gtol: float = 1e-3,
) -> np.ndarray:
    """Return where L-BFGS ends, if it moves in the coordinates of ``scale``."""
    from scipy.optimize import minimize  # slow to import, and most fits do not need it

    first = potential(centre)[0]

    def whitened(z: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = potential(position((centre, scale), z))
        rise = value - first if value < math.inf else 1.0  # any rise makes the search step back
        return rise, in_frame((centre, scale), gradient)

    options = {"maxfun": evaluations, "gtol": gtol, "maxcor": 20}
    found = minimize(whitened, np.zeros(len(centre)), jac=True, method="L-BFGS-B", options=options)
    return position((centre, scale), found.x)


def nearest_to_the_axes(scale: np.ndarray) -> np.ndarray:
    """Of the covariance's roots, take that whose z is most like theta (Kessy et al., 2018).

    A sampler that goes on to tune a scale for each coordinate can then mend a single site's.
    """
    sds = np.linalg.norm(scale, axis=1, keepdims=True)
    vectors, sizes, _ = np.linalg.svd(scale / sds)
    return sds * (vectors * sizes) @ vectors.T


def _bends_on_every_axis(potential: Potential, centre: np.ndarray, scale: np.ndarray) -> bool:
    """A descent into a funnel may end where gradients overflow, and that passes for curvature."""
    slope, sds = potential(centre)[1], 1 / np.linalg.norm(np.linalg.inv(scale), axis=0)

    def bends(step: np.ndarray) -> bool:
        value, there = potential(centre + step)
        return value < math.inf and (there - slope) @ step > 0.01

    return all(bends(step) or bends(-step) for step in np.diag(sds))


def _curvature(
    potential: Potential, centre: np.ndarray, scale: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the axes, resized to about one standard deviation, and the Hessian along them.

    Differences of gradients over such a reach need no second derivative, and drown rounding.
    """
    axes, changes = [], []
    for axis in scale.T:
        factor = 1.0
        for _ in range(8):
            axis = factor * axis
            (above, ahead), (below, behind) = (potential(centre + h * axis) for h in (0.25, -0.25))
            change = 2 * (ahead - behind)
            bend = abs(change @ axis) if above + below < math.inf else math.inf
            if 0.2 < bend < 5:
                break
            factor = np.clip(1 / np.sqrt(bend), 0.03, 30)
        axes.append(axis)
        changes.append(change)
    curvature = np.array(changes) @ np.array(axes).T
    return np.array(axes).T, (curvature + curvature.T) / 2
