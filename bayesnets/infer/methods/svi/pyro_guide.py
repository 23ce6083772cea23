"""SVI with a user's own Pyro guide, made pure so that both engines can run it."""

import copy
import weakref
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from pyro.infer.autoguide import AutoGuide
from torch import Tensor
from torch.distributions import transform_to

from bayesnets.compiler.derivatives import value_and_grad
from bayesnets.infer import collect
from bayesnets.infer.approximation import check_guide
from bayesnets.infer.methods.svi.noise import SuppliedNoise, draw, passes_gradients
from bayesnets.infer.optimiser import Objective, Training, default_lr, minimise
from bayesnets.infer.problem import Problem
from bayesnets.infer.start import flattened, initial
from bayesnets.model.discovery import Discovery
from bayesnets.model.flows import modules_in, scored_now
from bayesnets.model.general.arguments import Closure
from bayesnets.model.general.bound import GeneralModel
from bayesnets.model.general.replay import plates_of
from bayesnets.model.inputs import Batch
from bayesnets.model.layers import Layers
from bayesnets.model.modules import on_device
from bayesnets.model.program import Program
from bayesnets.model.replay import Message, Replay, Statement
from bayesnets.model.sites import Layout
from bayesnets.posterior.draws import FitResult
from bayesnets.runtime.feed import Tick

_SCORED_PARTICLES = 4  # each is the others' baseline


def fit_pyro_guide(
    problem: Problem, guide: Callable, particles: int, draws: int, training: Training
) -> FitResult:
    """Maximise the ELBO over the guide's and the model's parameters, and draw from the guide."""
    model, density, rows = problem.model, problem.density, problem.some_rows
    # An autoguide builds its parameters at its first call, so that call is made on a copy.
    guide = _copy_of(guide, problem.function)
    if isinstance(model, GeneralModel):
        guide = Closure(guide, *model.arguments)
    # Summing out is exact only over whole plates, and a loop must always visit the same sites.
    subsamples = isinstance(model, GeneralModel) and not model.summed_out
    vectorised = {name for around in model.plates.values() for name in around}

    def plates(subsample: bool) -> Any:
        return plates_of(lambda name, size: size if subsample and name in vectorised else None)

    with model.modules.borrowed(), on_device(model.device), plates(subsamples):
        guide(rows.x, rows.y)
        with SuppliedNoise(None) as counter:
            first = _GuideDiscovery(guide, rows.x, rows.y, model.dtype, model.device, validate=True)
    if not model.structure.is_repeatable:  # as a Gaussian process's likelihood is not
        with counter:
            density.replay(initial(density, problem.seed / "start" / 0), rows)
    program = Program(first)
    latents = density.names(lambda site: site.is_latent)
    if missing := [name for name in latents if name not in first.latents]:
        raise ValueError(f"The guide does not sample the model's latent sites {missing}.")
    drawn = [first.latents[name].value for name in latents]
    if "discrete" in first.provenance.escaped | first.provenance.sources(*drawn):
        raise ValueError(
            "The guide's continuous sites depend on its discrete ones, which are summed out here. "
            "Write a guide for the continuous sites alone, or use guide='mean-field'."
        )
    scored = [n for n, s in first.latents.items() if not passes_gradients(s.distribution)]
    scored = [name for name in scored if name not in first.discrete]
    particles = max(particles, _SCORED_PARTICLES) if scored else particles
    points = {name: site for name, site in model.sites.items() if not site.is_latent}
    layout = Layout((points | program.sites).values(), model.dtype, model.device)

    def sample(
        vector: Tensor, batch: Batch, subsample: bool
    ) -> tuple[dict[str, Tensor], dict[str, Statement]]:
        """Return the model's sites and plates' indices, and the guide's continuous statements."""
        values = {
            n: transform_to(layout.sites[n].support)(v) for n, v in layout.split(vector).items()
        }
        replay = _GuideReplay(program.constants | values, {}, 0, model.dtype)  # no plate is a batch
        with plates(subsample):
            program.call(replay, Layers({}), batch.x, batch.y)
        drawn = {name: replay.latents[name].value for name in latents}
        own = {
            n: s for n, s in (replay.latents | replay.factors).items() if n not in first.discrete
        }
        return {name: values[name] for name in points} | drawn | replay.indices, own

    def cost_of(vector: Tensor, batch: Batch, subsample: bool, noise: Tensor) -> tuple[Tensor, Any]:
        """Return log q - log p at one draw, and log q of the sites that pass no gradients."""
        with SuppliedNoise(noise):
            values, own = sample(vector, batch, subsample)
            layers = Layers(model.constants, density.adapting)
            replay = model.run(values, batch.x, batch.y, layers=layers)
        terms = {name: statement.log_prob().sum() for name, statement in own.items()}
        log_q = sum(term.detach() if n in scored else term for n, term in terms.items())
        score = sum(own[n].distribution.log_prob(own[n].value).sum() for n in scored)
        log_prior = density.other_log_prior(replay) + sum(
            replay.latents[name].log_prob().sum() for name in sorted(density.gaussian)
        )
        return log_q - log_prior - density.log_likelihood(replay, batch), score

    def loss(vector: Tensor, tick: Tick, member: Any) -> Tensor:
        at = partial(cost_of, vector, tick.batch, subsamples)
        costs, scores = zip(*map(at, tick.noise.reshape(particles, counter.used)), strict=True)
        cost = torch.stack(costs)
        if not scored:
            return cost.mean()
        # The score-function estimator: this term is zero, but has the gradient that draws lack.
        score, advantage = torch.stack(scores), (cost - cost.mean()).detach()
        return cost.mean() + ((score - score.detach()) * advantage).sum() / (particles - 1)

    start = problem.start.recall("pyro guide", initial(layout, problem.seed / "guide"))
    objective = Objective(density, loss, particles * counter.used, is_noisy=True)
    # A step size of its own: minimise's default assumes that the vector begins with theta.
    training = replace(training, lr=training.lr or default_lr(problem))
    (vector,), history = minimise(problem, objective, [start], training)
    draws = draws if latents else 1  # an empty guide gives a point estimate
    with torch.no_grad():
        others, found, log_q = initial(density, problem.seed / "start" / 0), [], []
        for _ in range(draws):
            values, own = sample(vector, rows, subsample=False)
            found.append(flattened(density, values, rows, others))
            log_q.append(float(sum(statement.log_prob().sum() for statement in own.values())))
    thetas, latent = torch.stack(found), density.holding_points(found[0])

    with SuppliedNoise(None) as needed:  # more than in training, if plates were subsampled
        sample(vector, rows, subsample=False)

    def slopes(count: int) -> Tensor:
        at = partial(cost_of, vector, problem.gathered.everything(), False)
        noise = (problem.seed / "newton").normal(count, needed.used, like=vector)
        return torch.stack([value_and_grad(lambda z: at(z)[0], each)[1] for each in noise])

    # A point estimate claims no spread, and a scaled statement has no density.
    is_scaled = any(each.weight is not None for each in own.values())
    if thetas[:, : latent.size].diff(dim=0).any(0).all() and not is_scaled:
        weighed = thetas[:, : latent.size], thetas.new_tensor(log_q)
        is_smooth = needed.used and not scored
        check_guide(problem, latent, *weighed, history, slopes if is_smooth else None)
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

    def _pyro_post_sample(self, msg: Message) -> None:
        if (site := self.latents.get(msg["name"])) and modules_in(site.distribution):
            self.latents[msg["name"]] = site._replace(distribution=scored_now(*site[:2]))

    def _latent(self, msg: Message) -> Tensor:
        if msg["fn"].has_enumerate_support:  # the model sums it out, which no guide can better
            return msg["fn"].enumerate_support()[0]
        return draw(msg["fn"])


class _GuideDiscovery(_GuideReplay, Discovery):
    """A first run in which only parameters are unknowns."""

    @property
    def discrete(self) -> list[str]:
        return [n for n, s in self.latents.items() if s.distribution.has_enumerate_support]

    def _meet_flow(self, name: str) -> None:
        """It is scored as it is met."""

    def _latent(self, msg: Message) -> Tensor:
        value = super()._latent(msg)
        if msg["fn"].has_enumerate_support:
            self.provenance.mark(value, "discrete")
        return value
