"""SVI with a user's own Pyro guide, made pure so that both engines can run it."""

import copy
import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from pyro.infer.autoguide import AutoGuide
from torch import Tensor
from torch.distributions import transform_to
from torch.overrides import TorchFunctionMode

from bayesnets.infer import collect
from bayesnets.infer.optimiser import Objective, Training, default_lr, minimise
from bayesnets.infer.problem import Problem
from bayesnets.infer.start import flattened, initial
from bayesnets.model.discovery import Discovery
from bayesnets.model.general.arguments import Closure
from bayesnets.model.general.bound import GeneralModel
from bayesnets.model.general.replay import plates_of
from bayesnets.model.inputs import Batch
from bayesnets.model.layers import Layers
from bayesnets.model.modules import on_device
from bayesnets.model.program import Program
from bayesnets.model.replay import Message, Replay
from bayesnets.model.sites import Layout
from bayesnets.posterior.draws import FitResult
from bayesnets.runtime.feed import Tick


def fit_pyro_guide(
    problem: Problem, guide: Callable, particles: int, draws: int, training: Training
) -> FitResult:
    """Maximise the ELBO over the guide's and the model's parameters, and draw from the guide."""
    model, density, rows = problem.model, problem.density, problem.some_rows
    # An autoguide builds its parameters at its first call, so that call is made on a copy.
    guide = _copy_of(guide, problem.function)
    if isinstance(model, GeneralModel):
        guide = Closure(guide, *model.arguments)
    # Summing out is exact only over whole plates.
    subsamples = isinstance(model, GeneralModel) and not model.summed_out

    def plates(subsample: bool) -> Any:
        return plates_of(lambda name, size: size if subsample else None)

    with model.modules.borrowed(), on_device(model.device), plates(subsamples):
        guide(rows.x, rows.y)
        with _SuppliedNoise(None) as counter:
            first = _GuideDiscovery(guide, rows.x, rows.y, model.dtype, model.device, validate=True)
    program = Program(first)
    latents = density.names(lambda site: site.is_latent)
    if missing := [name for name in latents if name not in first.latents]:
        raise ValueError(f"The guide does not sample the model's latent sites {missing}.")
    points = {name: site for name, site in model.sites.items() if not site.is_latent}
    layout = Layout((points | program.sites).values(), model.dtype, model.device)

    def sample(
        vector: Tensor, batch: Batch, subsample: bool = subsamples
    ) -> tuple[dict[str, Tensor], Any]:
        """Return the model's sites and plates' indices, and their log density under the guide."""
        values = {
            n: transform_to(layout.sites[n].support)(v) for n, v in layout.split(vector).items()
        }
        replay = _GuideReplay(program.constants | values, {}, len(batch.y), model.dtype)
        with plates(subsample):
            program.call(replay, Layers({}), batch.x, batch.y)
        drawn = {name: replay.latents[name].value for name in latents}
        log_q = sum(statement.log_prob().sum() for statement in replay.latents.values())
        return {name: values[name] for name in points} | drawn | replay.indices, log_q

    def loss(vector: Tensor, tick: Tick, member: Any) -> Tensor:
        total = vector.new_zeros(())
        for noise in tick.noise.reshape(particles, counter.used):
            with _SuppliedNoise(noise):
                values, log_q = sample(vector, tick.batch)
            layers = Layers(model.constants, density.adapting)
            replay = model.run(values, tick.batch.x, tick.batch.y, layers=layers)
            log_prior = density.other_log_prior(replay) + sum(
                replay.latents[name].log_prob().sum() for name in sorted(density.gaussian)
            )
            total = total + log_q - log_prior - density.log_likelihood(replay, tick.batch)
        return total / particles

    start = problem.start.recall("pyro guide", initial(layout, problem.seed / "guide"))
    objective = Objective(density, loss, particles * counter.used, is_noisy=True)
    # A step size of its own: minimise's default assumes that the vector begins with theta.
    training = replace(training, lr=training.lr or default_lr(problem))
    (vector,), history = minimise(problem, objective, [start], training)
    with torch.no_grad():
        values = (sample(vector, rows, subsample=False)[0] for _ in range(draws))
        others = initial(density, problem.seed / "start" / 0)
        thetas = torch.stack([flattened(density, draw, rows, others) for draw in values])
    latent = density.holding_points(thetas[0])
    state = {"pyro guide": vector}
    return collect.from_vectors(problem, latent, thetas[:, : latent.size], history, state=state)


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
    """A replay that draws each site, and the rows of each plate that subsamples."""

    def __init__(self, *args: Any, **options: Any) -> None:
        self.indices: dict[str, Tensor] = {}
        super().__init__(*args, **options)

    def _plate(self, msg: Message) -> None:
        plate = msg["fn"]
        if msg["value"] is None and (plate.subsample_size or plate.size) < plate.size:
            # With replacement, and from normal noise, which a compiled step is given.
            levels = torch.special.ndtr(
                torch.empty(plate.subsample_size, dtype=self._dtype).normal_()
            )
            indices = (levels * plate.size).long().clamp(max=plate.size - 1)
            msg["value"] = self.indices[msg["name"]] = indices
        elif msg["value"] is None:
            msg["value"] = torch.arange(plate.size)

    def _point(self, msg: Message) -> Tensor:
        value: Any = super()._point(msg)
        value.unconstrained = weakref.ref(value)  # a plate that subsamples a parameter asks for it
        return value

    def _weight(self, msg: Message) -> Tensor | None:
        is_sampled = any(plate.name in self.indices for plate in msg["cond_indep_stack"])
        return super()._weight(msg | {"cond_indep_stack": ()} if is_sampled else msg)

    def _latent(self, msg: Message) -> Tensor:
        if not msg["fn"].has_rsample:
            raise ValueError(
                f"The guide's site {msg['name']!r} has no reparameterised sampler, so gradients "
                "cannot pass through it. Choose a distribution with rsample."
            )
        return msg["fn"].rsample()


class _GuideDiscovery(_GuideReplay, Discovery):
    """A first run in which only parameters are unknowns."""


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
