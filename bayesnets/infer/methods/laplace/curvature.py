"""One sweep over the data, which fills the blocks of the precision."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from bayesnets.errors import DivergenceError
from bayesnets.infer.methods.laplace.anatomy import Anatomy, leaves, matrix_of, run, sites_of
from bayesnets.infer.methods.laplace.blocks import Dense, Diagonal, Kronecker, LowRank, Spectrum
from bayesnets.infer.methods.laplace.fisher import Fisher, Parameters
from bayesnets.infer.methods.laplace.plan import Plan
from bayesnets.infer.methods.laplace.prior import curvature_of, positive_part
from bayesnets.infer.methods.laplace.taps import Call, Taps
from bayesnets.infer.problem import Problem
from bayesnets.infer.sweeps import batches
from bayesnets.model.inputs import Batch, Inputs, apply
from bayesnets.model.replay import CORRELATIONS
from bayesnets.predictive.families import describe
from bayesnets.runtime.seeds import Seed

_ACTIVATIONS, _GRADIENTS = 2**22, 2**23  # numbers held at once


class Curvature(NamedTuple):
    """The log density near one point.

    ``targets`` is the weighted number of targets, and ``misfit`` the weighted sum of their squared,
    standardised residuals, if the likelihood has a location and a scale.
    """

    tunable: list[Spectrum]
    apart: list[Spectrum]
    log_joint: float
    targets: float
    misfit: float


class Sweep:
    """Measures the curvature at ``theta``.

    Parameters
    ----------
    anatomy, plan
        The sites, and their blocks.
    probes
        Random probes for each row; None takes the Fisher information exactly.
    """

    def __init__(self, anatomy: Anatomy, plan: Plan, theta: Tensor, probes: int | None) -> None:
        self._anatomy, self._density = anatomy, anatomy.density
        self._theta, self._probes, self._free = theta, probes, leaves(anatomy.density, theta)
        self._places = self._density.split(torch.arange(len(theta), device=theta.device))
        self._layers = {
            layer: Kronecker(
                torch.cat([matrix_of(self._places[name], layer) for name in sites_of(layer)], 1)
            )
            for layer in plan.layers
        }
        dense = LowRank if plan.is_low_rank else Dense
        groups: list[tuple[type, list[str]]] = [
            (dense, plan.dense),
            (Diagonal, plan.diagonal),
            (Dense, plan.apart),
        ]
        self._blocks = [(kind(self._index(names)), names) for kind, names in groups if names]
        self._has_apart, self._vectorises = bool(plan.apart), True
        self._by_row = [name for _, names in self._blocks for name in names]

    def __call__(self, problem: Problem, factors_are_data: bool) -> Curvature:
        """Sweep the data. Curvature that counts as the data's is not scaled with the prior."""
        density, theta, rows = self._density, self._theta, problem.some_rows
        coupled = self._index(self._anatomy.coupled)
        rest = theta.new_zeros(len(coupled), len(coupled), dtype=torch.float64)
        totals = theta.new_zeros(3, dtype=torch.float64)
        for number, batch in enumerate(batches(problem, self._rows_at_once(), "curvature")):
            totals += self._add(batch, problem.seed / "probes" / number)
            if density.model.structure.row_factors and len(coupled):
                rest += curvature_of(self._row_factors(batch), theta, coupled)
        if len(coupled):
            rest += curvature_of(self._other_priors(rows), theta, coupled)
            self._share_out(positive_part(rest), coupled, factors_are_data)
        if self._anatomy.correlated:
            self._add_correlations(rows, factors_are_data)

        log_likelihood, targets, misfit = totals.tolist()
        log_prior = float(density.log_prior(theta, density.replay(theta, rows)))
        precision = density.flatten(self._anatomy.precisions)
        blocks = [*self._layers.values(), *(block for block, _ in self._blocks)]
        spectra = [block.spectrum(precision) for block in blocks]
        cut = len(spectra) - self._has_apart
        return Curvature(spectra[:cut], spectra[cut:], log_likelihood + log_prior, targets, misfit)

    def _index(self, names: Sequence[str]) -> Tensor:
        nothing = self._theta.new_zeros(0, dtype=torch.long)
        return torch.cat([nothing, *(self._places[name].flatten() for name in names)])

    def _rows_at_once(self) -> int:
        columns = max(1, self._anatomy.fisher.columns)
        probes, size = self._probes or columns, self._anatomy.count(self._by_row)
        rows = self._density.model.rows_per_pass(_ACTIVATIONS // (probes if size else 1))
        return max(1, min(rows, _GRADIENTS // (max(probes, 32) * columns + probes * size)))

    def _add(self, batch: Batch, seed: Seed) -> Tensor:
        """Add a batch to every block, and return its log-likelihood, targets and misfit."""
        names = {id(leaf): name for name, leaf in self._free.items()}
        tapped: list[tuple[Kronecker, Call, Tensor]] = []

        def tap(call: Call) -> Tensor:
            output, layer = call.run(), call.layer(names)
            if layer not in self._layers:
                return output
            # The model may go on to change the input or the output in place.
            zero = torch.zeros_like(output, requires_grad=True)
            kept = call._replace(input=call.input.detach().clone())
            tapped.append((self._layers[layer], kept, zero))
            return output + zero

        with Taps(tap):
            replay = run(self._density, self._free, batch)
        fisher, totals = Fisher(replay, batch.weight), []
        totals.append(self._density.log_likelihood(replay, batch).detach())
        totals += fisher.misfit()
        if not totals[0].isfinite():
            raise DivergenceError(
                "The log-likelihood is not finite at the mode. Lower lr, and standardise x and y."
            )
        if fisher.varying:
            with seed.as_default(batch.y.device):
                probes = fisher.probes(self._probes)
            if tapped:
                _add_to_layers(tapped, fisher, probes)
            for gradients in self._row_gradients(batch, probes) if self._blocks else ():
                for block, sites in self._blocks:
                    block.add(torch.cat([gradients[name] for name in sites], 1))
        return torch.stack(totals)

    def _row_gradients(self, batch: Batch, probes: Parameters) -> Iterator[dict[str, Tensor]]:
        """Yield Jᵀ v for every row and probe, in pieces of shape ``(count, size of site)``."""
        values = self._density.split(self._theta)
        wanted = {name: values[name] for name in self._by_row}
        model, is_row_wise = self._density.model, self._density.model.shortcuts.chunks

        def likelihood(free: dict[str, Tensor], x: Inputs) -> Parameters:
            replay = model.run(self._density.constants, x, free=self._density.held | values | free)
            parameters = describe(replay.observation.distribution, replay.rows)[1]
            return {name: parameters[name] for name in probes}

        def one_row(x: Inputs, vectors: Parameters) -> dict[str, Tensor]:
            alone = apply(lambda part: part[None], x)
            pull_back = torch.func.vjp(lambda free: likelihood(free, alone), wanted)[1]
            return torch.vmap(pull_back)({name: v[:, None] for name, v in vectors.items()})[0]

        if self._vectorises and is_row_wise:
            try:
                with model.with_every_derivative(), torch.no_grad():
                    found = torch.vmap(one_row, (0, 1))(batch.x, probes)
                yield {name: g.reshape(-1, wanted[name].numel()) for name, g in found.items()}
                return
            except RuntimeError:  # a recurrent layer, or Python that branches on a value
                self._vectorises = False
        free = {name: self._free[name] for name in wanted}
        for row in range(len(batch.y)):
            x, place = (batch.take(slice(row, row + 1)).x, 0) if is_row_wise else (batch.x, row)
            outputs = {name: value[place] for name, value in likelihood(free, x).items()}
            vectors = {name: value[:, row] for name, value in probes.items()}
            by_site = zip(*_pull_back(outputs, vectors, list(free.values())), strict=True)
            yield {
                n: torch.stack(g).reshape(len(g), -1) for n, g in zip(free, by_site, strict=True)
            }

    def _row_factors(self, batch: Batch) -> Callable[[Tensor], Tensor | float]:
        def total(theta: Tensor) -> Tensor | float:
            factors = self._density.replay(theta, batch).observation.factors
            return 0.0 if factors is None else batch.weight @ factors

        return total

    def _other_priors(self, rows: Batch) -> Callable[[Tensor], Tensor | float]:
        density, known = self._density, self._anatomy.precisions

        def total(theta: Tensor) -> Tensor | float:
            replay = density.replay(theta, rows)
            replay.factors.pop(CORRELATIONS, None)
            return density.other_log_prior(replay, skip=known)

        return total

    def _add_correlations(self, rows: Batch, is_tuned: bool) -> None:
        """Give dense blocks a joint prior's part off the diagonal, which may curve either way."""
        if is_tuned:
            raise ValueError("An earlier posterior is no prior to rescale. Leave out tune=True.")

        def term(theta: Tensor) -> Tensor:
            return self._density.replay(theta, rows).factors[CORRELATIONS].log_prob().sum()

        for block, names in self._blocks:
            if isinstance(block, Dense) and set(names) & set(self._anatomy.correlated):
                block.prior += curvature_of(term, self._theta, block.index)

    def _share_out(self, matrix: Tensor, index: Tensor, as_data: bool) -> None:
        """Add to each dense block its part of a matrix over the sorted entries ``index``."""
        for block, _ in self._blocks:
            if isinstance(block, Dense):
                here = torch.isin(block.index, index).nonzero()[:, 0]
                there = torch.searchsorted(index, block.index[here])
                target = block.data if as_data else block.prior
                target[here[:, None], here] += matrix[there[:, None], there]


def _add_to_layers(
    tapped: list[tuple[Kronecker, Call, Tensor]], fisher: Fisher, probes: Parameters
) -> None:
    weight = fisher.weight.mean(1)
    for block, call, _ in tapped:
        patches = call.patches()
        has_rows_first = patches.ndim > 1 and len(patches) == len(weight)
        by_row = weight.reshape(-1, *(1,) * (patches.ndim - 2))
        block.add_inputs(patches, by_row if has_rows_first else weight.mean())
    for gradients in _pull_back(fisher.varying, probes, [zero for *_, zero in tapped]):
        for (block, call, _), gradient in zip(tapped, gradients, strict=True):
            block.add_gradients(gradient.movedim(call.output_axis, -1))


def _pull_back(
    outputs: Parameters, probes: Parameters, inputs: list[Tensor]
) -> Iterator[Sequence[Tensor]]:
    """Yield the gradients at the inputs, probe by probe."""
    for vectors in zip(*probes.values(), strict=True):
        terms = [(outputs[name] * v).sum() for name, v in zip(probes, vectors, strict=True)]
        yield torch.autograd.grad(terms, inputs, retain_graph=True, materialize_grads=True)
