"""SVI with a user's own Pyro guide, made pure so that both engines can run it."""

import copy
import weakref
from collections.abc import Callable
from typing import Any

import torch
from pyro.infer.autoguide import AutoGuide
from torch import Tensor
from torch.distributions import transform_to
from torch.overrides import TorchFunctionMode

from bayesnets.infer import collect
from bayesnets.infer.optimiser import default_lr, minimise
from bayesnets.infer.problem import Problem
from bayesnets.model.discovery import Survey
from bayesnets.model.layout import Layout
from bayesnets.model.program import Program
from bayesnets.model.replay import Message, Replay
from bayesnets.posterior.posterior import Posterior
from bayesnets.runtime.data import Batch
from bayesnets.runtime.feed import Tick


def fit_pyro_guide(
    problem: Problem, guide: Callable, particles: int, draws: int, options: dict[str, Any]
) -> Posterior:
    """Maximise the ELBO over the guide's and the model's parameters, and draw from the guide."""
    model, density, rows = problem.model, problem.density, problem.some_rows
    # An autoguide builds its parameters at its first call, so that call is made on a copy.
    guide = _copy_of(guide, problem.function)
    with model.networks.borrowed():
        guide(rows.x, rows.y)
    survey = _GuideSurvey(len(rows.y), len(rows.y), model.dtype)
    with _SuppliedNoise(None) as counter:
        program = Program(guide, survey, model.device, rows.x, rows.y)
    latents = density.names(lambda site: site.is_latent)
    if missing := [name for name in latents if name not in survey.latents]:
        raise ValueError(f"The guide does not sample the model's latent sites {missing}.")
    points = {name: site for name, site in model.sites.items() if not site.is_latent}
    layout = Layout((points | program.sites).values(), model.dtype, model.device)

    def sample(vector: Tensor, batch: Batch) -> tuple[dict[str, Tensor], Tensor]:
        """Return values of all the model's sites, and their log density under the guide."""
        values = {
            n: transform_to(layout.sites[n].support)(v) for n, v in layout.split(vector).items()
        }
        replay = _GuideReplay(values, {}, None, len(batch.y), model.dtype)
        program.call(replay, program.constants | values, batch.x, batch.y)
        drawn = {name: replay.latents[name].value for name in latents}
        return {name: values[name] for name in points} | drawn, replay.log_density

    def loss(vector: Tensor, tick: Tick, own: Any) -> Tensor:
        total = vector.new_zeros(())
        for noise in tick.noise.reshape(particles, counter.used):
            with _SuppliedNoise(noise):
                values, log_q = sample(vector, tick.batch)
            replay = model.run(values, tick.batch.x, tick.batch.y, adapting=density.adapting)
            log_prior = density.other_log_prior(replay) + sum(
                replay.latents[name].log_prob().sum() for name in sorted(density.gaussian)
            )
            total = total + log_q - log_prior - density.log_likelihood(replay, tick.batch)
        return total / particles

    start = layout.start(problem.seed / "guide")
    earlier = problem.previous._state.get("pyro guide") if problem.previous else None
    start = earlier.to(start) if earlier is not None and earlier.shape == start.shape else start
    # A step size of its own: minimise's default assumes that the vector begins with theta.
    options = options | {"lr": options["lr"] or default_lr(problem)}
    (vector,), history = minimise(
        problem, density, [start], loss, noise=particles * counter.used, **options
    )
    with torch.no_grad():
        thetas = torch.stack([problem.flatten(sample(vector, rows)[0]) for _ in range(draws)])
    latent = density.holding_points(thetas[0])
    state = {"pyro guide": vector}
    return collect.from_vectors(problem, latent, thetas[:, : latent.size], history, _state=state)


def _copy_of(guide: Callable, model: Callable) -> Callable:
    """Copy a guide. ``deepcopy`` alone would make an autoguide, and its copy, forget the model."""
    modules = guide.modules() if isinstance(guide, torch.nn.Module) else ()
    autoguides = [module for module in modules if isinstance(module, AutoGuide)]
    copies: dict[int, Any] = {id(part): object.__new__(type(part)) for part in autoguides}
    copies[id(model)] = model
    for part in autoguides:
        master = part.master and weakref.ref(copies[id(part.master())])
        vars(copies[id(part)]).update(copy.deepcopy(vars(part), copies), master=master)
    return copy.deepcopy(guide, copies)


class _GuideReplay(Replay):
    """A replay that draws each site, and adds up their log density."""

    log_density: Any = 0.0

    def _latent(self, msg: Message) -> Tensor:
        if not msg["fn"].has_rsample:
            raise ValueError(
                f"The guide's site {msg['name']!r} has no reparameterised sampler, so gradients "
                "cannot pass through it. Choose a distribution with rsample."
            )
        value = msg["fn"].rsample()
        self.log_density = (
            self.log_density + self._statement(msg, msg["fn"], value).log_prob().sum()
        )
        return value


class _GuideSurvey(Survey):
    """A survey in which only parameters are unknowns."""

    def _latent(self, msg: Message) -> Tensor:
        return msg["fn"].rsample() if msg["fn"].has_rsample else msg["fn"].sample()


class _SuppliedNoise(TorchFunctionMode):
    """Serves a guide's standard normal draws from one vector; given none, it counts them."""

    def __init__(self, noise: Tensor | None) -> None:
        super().__init__()
        self._noise, self.used = noise, 0

    def __torch_function__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        if func is not Tensor.normal_ or len(args) > 1 or kwargs:
            return func(*args, **kwargs or {})
        (blank,), first = args, self.used
        self.used += blank.numel()
        return (
            func(blank) if self._noise is None else self._noise[first : self.used].view(blank.shape)
        )
