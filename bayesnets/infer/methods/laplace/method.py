"""The options of the Laplace approximation, and its steps in order."""

from collections.abc import Collection, Sequence
from dataclasses import InitVar, dataclass, replace

import numpy as np
import torch
from torch import Tensor

from bayesnets.infer import batch_norm, collect
from bayesnets.infer.approximation import check_approximation
from bayesnets.infer.method import Method, tunes
from bayesnets.infer.methods.laplace.anatomy import Anatomy
from bayesnets.infer.methods.laplace.curvature import Curvature, Sweep
from bayesnets.infer.methods.laplace.dense import MOST_LATENTS, check_gaussian, dense_laplace
from bayesnets.infer.methods.laplace.evidence import Evidence, Noise, find_noise
from bayesnets.infer.methods.laplace.newton import polish
from bayesnets.infer.methods.laplace.plan import Plan, choose_sites, make_plan
from bayesnets.infer.methods.laplace.prior_floor import floored, within_held_out_error
from bayesnets.infer.optimiser import Objective, Trained, Training, fit_likelihood
from bayesnets.infer.problem import Problem
from bayesnets.infer.tuning import Tuning
from bayesnets.infer.tuning.scope import is_settled_by_its_rows, is_tunable
from bayesnets.infer.tuning.width import Gaussians, as_wide_as
from bayesnets.model.density import Density
from bayesnets.model.shortcuts import agree
from bayesnets.model.sites import is_unconstrained
from bayesnets.nn.priors import NormalPrior
from bayesnets.options import check_choice
from bayesnets.posterior.checks.report import Finding
from bayesnets.posterior.draws import FitResult
from bayesnets.posterior.prediction import Predictor
from bayesnets.predictive.families import ClassFamily

_PROBES, _MOST_EXACT = 16, 32  # backward passes for each batch
_MOST_POLISHED = 4096  # weights; Newton steps seldom help a larger network


@dataclass(frozen=True, kw_only=True)
class Laplace(Method):
    """A Gaussian at the posterior's mode, or at a trained network's weights.

    It is exact for a linear model with Normal priors and known noise. ``Posterior.info`` gives the
    ``"log_evidence"``, the ``"structure"`` used, and the tuned ``"prior_precision_factor"``.

    Parameters
    ----------
    bayesian, weights
        Which are uncertain, under either name: ``"all"``, ``"last"`` for the last layer, or a list
        of names as in ``BNN``. ``"auto"`` takes all of a small network, as much of a medium one as
        is cheap, unless it is a classifier that may overfit, and else the last layer.
    structure
        ``"full"``, ``"diagonal"`` or ``"kronecker"``, which is diagonal in whatever is not a linear
        or convolutional layer. ``"auto"`` is full for up to 2,048 weights or training targets, and
        Kronecker beyond.
    curvature
        ``"gauss-newton"`` takes one backward pass for each output. ``"fisher"`` estimates the same
        matrix from 16 random ones, and ``"auto"`` turns to that beyond 32 outputs.
    tune
        Whether the marginal likelihood sets a learned noise, and one factor on the weights' prior
        precision. None tunes the noise, and the prior if it is ``BNN``'s default, but stops
        short of washing out a classifier; in a tuned fit, cross-validation sets the mode and the
        noise instead, and bounds the width. True rescales Normal priors that you stated too, and
        for a last layer follows the evidence all the way. A fixed noise is always kept.
        ``fit(tune=False)`` turns None into False.
    linearised
        Whether a draw is the model expanded to first order around the mode, which is the model
        that the curvature describes. Without this, draws of hidden layers predict badly.
    steps, batch_size, lr
        For finding the mode; see ``Method``. A trained network takes no steps unless asked to.
    draws
        None takes 1,000 for small models, and down to 100 for large ones.

    Examples
    --------
    >>> import torch, bayesnets as bn
    >>> x = torch.linspace(-1, 1, 20)[:, None]
    >>> model = bn.BNN(torch.nn.Linear(1, 1), bn.nn.Gaussian(0.5), bn.nn.NormalPrior(1.0))
    >>> posterior = bn.fit(model, x, 2 * x, method=Laplace(steps=100), seed=0)
    >>> round(posterior.info["log_evidence"], 2)
    -10.36
    """

    name = "laplace"
    needs_float64 = True
    weights: str | Sequence[str] = "auto"
    structure: str = "auto"
    curvature: str = "auto"
    tune: bool | None = None
    linearised: bool = True
    steps: int | None = None
    batch_size: int | None = None
    lr: float | None = None
    draws: int | None = None
    bayesian: InitVar[str | Sequence[str] | None] = None  # files and checkpoints hold ``weights``

    def __post_init__(self, bayesian: str | Sequence[str] | None) -> None:
        super().__post_init__()
        if bayesian is not None:
            if self.weights != "auto":
                raise ValueError("bayesian and weights are two names for one option. Give one.")
            object.__setattr__(self, "weights", bayesian)
        check_choice(self.structure, "structure", ("auto", "full", "kronecker", "diagonal"))
        check_choice(self.curvature, "curvature", ("auto", "gauss-newton", "fisher"))
        if self.tune not in (None, True, False) or self.linearised not in (True, False):
            raise ValueError("tune must be None, True or False, and linearised True or False.")
        if not isinstance(self.weights, str):
            names = tuple(self.weights) if isinstance(self.weights, Sequence) else ()
            if not names or not all(isinstance(name, str) for name in names):
                option = "weights" if bayesian is None else "bayesian"
                raise ValueError(f"{option} must be 'all', 'last' or names, not {self.weights!r}.")
            object.__setattr__(self, "weights", names)

    @torch.enable_grad()
    def __call__(self, problem: Problem) -> FitResult:
        """Run the method."""
        if self.tune is None and not problem.may_tune:
            return replace(self, tune=False)(problem)
        problem.require_latents(self.name)
        if not problem.model.structure.is_repeatable:
            raise ValueError(
                "The model draws random numbers outside pyro.sample, so it has no one mode or "
                "curvature. Make its forward pass deterministic, or use method='svi'."
            )
        if not problem.model.has_rows:
            return self._without_rows(problem)
        # Planning comes first, so that a request that cannot be met costs no training.
        (start,) = problem.starts(1)
        latents = problem.density.names(lambda site: site.is_latent)
        anatomy = _anatomy(problem, start, latents)
        rows, may_go_deep = len(problem.data), self._may_go_deep(problem, anatomy)
        chosen = choose_sites(anatomy, self.weights, self.structure, rows, may_go_deep)
        if problem.start.is_trained and not self.steps:
            problem = problem.with_only(chosen)
        anatomy = _anatomy(problem, start, chosen)
        _note_scales(problem, anatomy)
        tunes_prior = self._tunes_prior(problem, anatomy)
        plan, noise, probes = self._plan(problem, anatomy, tunes_prior)

        tuning = self._tuning(problem, is_whole=len(chosen) == len(latents))
        (mode,), history = self._find_mode(tuning, start)
        frozen = batch_norm.frozen_at(problem, problem.density, mode)
        density = frozen.holding(frozen.sites.keys() - anatomy.free.keys(), mode)
        theta = density.flatten(frozen.split(mode))
        anatomy = Anatomy(density, theta, anatomy.batch)

        def measure(theta: Tensor) -> Curvature:
            return Sweep(anatomy, plan, theta, probes)(problem, factors_are_data=tunes_prior)

        curvature = measure(theta)
        if tuning.score:  # held-out rows have set the mode and the noise
            noise = None
        elif density.size <= _MOST_POLISHED and self.steps != 0 and not problem.start.is_trained:
            theta, curvature = polish(problem, density, theta, curvature, measure)
        evidence = Evidence(anatomy, theta, curvature, noise)
        factors = evidence.maximise(tunes_prior)

        left_out = {*plan.apart, *filter(problem.model.has_moving_support, density.sites)}
        expanded = [name for name in density.sites if name not in left_out]

        def build(gaussians: Gaussians, draws: int) -> FitResult:
            result = collect.from_gaussians(problem, density, gaussians, draws, history)
            return replace(result, linearised_at={name: result.centre[name] for name in expanded})

        has_classes = isinstance(anatomy.fisher.family, ClassFamily)
        if tunes_prior and has_classes:
            kept = self._share_to_keep(density, tuning)
            factors = floored(problem, evidence, factors, build, kept)
        elif tunes_prior and tuning.noise_share:
            factors = within_held_out_error(evidence, factors, tuning.noise_share)
        gaussians: Gaussians = [evidence.gaussian(factors)]
        if has_classes and tuning.doubt is not None and self.linearised:
            gaussians = as_wide_as(tuning.doubt, gaussians, build, problem, density)
        result = build(gaussians, self._draws(density))
        if not tunes_prior:  # or else the density is no longer the one that was approximated
            check_approximation(problem, density, gaussians[0], history)
        if _is_hierarchical(density):
            check_gaussian(problem, density, gaussians[0])
        if not self.linearised or (anatomy.has_factors and _is_linear(problem, result)):
            result = replace(result, linearised_at={})
        info = {
            "log_evidence": float(evidence(factors)),
            "structure": plan.structure,
            "prior_precision_factor": float(factors[0].exp()),
        }
        return replace(result, info=info)

    def _may_go_deep(self, problem: Problem, anatomy: Anatomy) -> bool:
        """A classifier that passes through its rows would then be far too unsure, even of those."""
        if not (self.linearised and isinstance(anatomy.fisher.family, ClassFamily)):
            return self.linearised
        run = problem, self.steps, self.batch_size
        is_restrained = tunes(self) and (is_tunable(*run) or is_settled_by_its_rows(*run))
        # Convolutions would predict ten times as slowly, and spread no further.
        return is_restrained and not problem.model.structure.convolves

    def _share_to_keep(self, density: Density, tuning: Tuning) -> float:
        """Keeping less leaves a good classifier underconfident, and more an overfitted one sure."""
        if tuning.score:  # held-out rows have calibrated the mode already
            return 0.99
        if len(density.names(lambda site: site.is_weight and len(site.shape) > 1)) > 1:
            return 0.97  # hidden layers spread new rows far more than those that they have seen
        return 0 if self.tune else 0.9

    def _draws(self, density: Density) -> int:
        return self.draws or 2 * min(max(2**19 // density.size, 50), 500)

    def _without_rows(self, problem: Problem) -> FitResult:
        size = problem.density.latent_size
        is_plain = self.weights in ("auto", "all") and self.structure in ("auto", "full")
        if size > MOST_LATENTS or self.tune or not is_plain:
            raise ValueError(
                "For a model that is not one of independent rows, Laplace takes the full Hessian "
                f"of at most {MOST_LATENTS:,} latent numbers, and no weights, structure or tune. "
                f"This one has {size:,}. Use method='nuts', 'mclmc' or 'svi'."
            )
        (mode,), history = self._find_mode(self._tuning(problem), *problem.starts(1))
        density = batch_norm.frozen_at(problem, problem.density, mode).holding_points(mode)
        return dense_laplace(problem, density, mode[:size], self._draws(density), history)

    def _tunes_prior(self, problem: Problem, anatomy: Anatomy) -> bool:
        density = anatomy.density
        if self.tune is None:
            stated = getattr(problem.function, "priors", {})
            weights = density.names(lambda site: site.is_weight)
            # The default may have been given an anchor. Around trained weights it stays as it is.
            default = () if problem.start.is_trained else getattr(problem.function, "unstated", ())
            is_usual = [name in default or stated.get(name) == NormalPrior() for name in weights]
            return bool(weights) and all(is_usual)
        if self.tune and (not (tuned := _weights(density)) or set(tuned) - density.gaussian):
            raise ValueError(
                "tune=True rescales fixed Normal priors, which these sites lack: "
                f"{[name for name in tuned or density.sites if name not in density.gaussian]}."
            )
        return self.tune

    def _plan(
        self, problem: Problem, anatomy: Anatomy, tunes_prior: bool
    ) -> tuple[Plan, Noise | None, int | None]:
        """Return the blocks, the noise if it can be tuned beside them, and the probes to use."""
        sites, noise = anatomy.density.sites, find_noise(anatomy)
        apart = noise.sites if noise else []
        if tunes_prior:
            untuned = [name for name in sites if name not in _weights(anatomy.density)]
            noise, apart = (noise if untuned == apart else None), untuned
        if len(apart) == len(sites):  # only the noise is unknown
            noise, apart = None, []
        columns = anatomy.fisher.columns
        is_exact = self.curvature == "gauss-newton" or (
            self.curvature == "auto" and columns <= _MOST_EXACT
        )
        gradients = len(problem.data) * (columns if is_exact else _PROBES)
        if is_exact and noise and anatomy.fisher.family.name == "gaussian":
            gradients //= 2  # the scale's own do not reach the weights
        plan = make_plan(anatomy, self.structure, apart, gradients)
        return plan, None if self.tune is False else noise, None if is_exact else _PROBES

    def _tuning(self, problem: Problem, is_whole: bool = True) -> Tuning:
        """A last layer shows next to none of the doubt about the layers before it."""
        objective, training = Objective.mode(problem.density, jacobian=True), Training.of(self)
        if tunes(self):
            return Tuning.of(problem, objective, training, covered=0.75 if is_whole else 0)
        return Tuning(problem, objective, training)

    def _find_mode(self, tuning: Tuning, start: Tensor) -> Trained:
        """Find the mode in unconstrained space, where the Gaussian lives."""
        problem, density = tuning.problem, tuning.objective.density
        if problem.start.is_trained:
            fitted = fit_likelihood(problem, density, start, jacobian=True)
            if not self.steps:
                return fitted
            start = fitted.thetas[0]
        return tuning.minimise([start])


@tunes.register
def _(method: Laplace) -> bool:
    return method.tune is None


def _anatomy(problem: Problem, start: Tensor, uncertain: Collection[str]) -> Anatomy:
    """Examine the density over these sites."""
    rows, whole = problem.some_rows, problem.density.with_stored_statistics()
    rows = rows.take(slice(2)) if problem.model.shortcuts.minibatches else rows
    density = whole.holding(whole.sites.keys() - uncertain, start)
    return Anatomy(density, density.flatten(whole.split(start)), rows)


def _note_scales(problem: Problem, anatomy: Anatomy) -> None:
    if scales := [name for name in anatomy.parents if name not in anatomy.precisions]:
        trouble = (
            f"Other sites' priors depend on {scales}. At the joint mode such a scale is too "
            "small, and may collapse to zero. Check the result against 'nuts'."
        )
        problem.note(Finding.at_most("prior scales at a joint mode", len(scales), 0, trouble))


def _is_hierarchical(density: Density) -> bool:
    """Tell whether a plate of latents may share a learned scale, as group effects do."""
    in_plates = density.sites.keys() & density.model.plates.keys()
    return bool(in_plates) and any(not is_unconstrained(s.support) for s in density.sites.values())


def _is_linear(problem: Problem, result: FitResult) -> bool:
    """Tell whether expanding the model changes no prediction. Its factors can then stay exact."""
    numbers, x, means = range(min(8, result.draws.count)), problem.some_rows.x, []
    for form in (result, replace(result, linearised_at={})):
        family, outputs = Predictor(problem.model, form)(numbers, x)
        means.append(torch.from_numpy(np.stack(family.moments(outputs["parameters"]))).float())
    return agree(*means)


def _weights(density: Density) -> list[str]:
    """Return the sites whose prior tuning rescales: the modules' weights, or else Normal ones."""
    return density.names(lambda s: s.is_weight) or density.names(
        lambda s: s.name in density.gaussian
    )
