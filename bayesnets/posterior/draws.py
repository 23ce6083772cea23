"""What a method returns: a table of draws, stored outright or regenerated from a seed."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from bayesnets.limits import check_fits
from bayesnets.model.inputs import Schema
from bayesnets.model.sites import Site
from bayesnets.runtime.extent import Extent

MOST_STORED = 2**24  # numbers in a table of Gaussian draws; a larger one is made on demand
CENTRES = "prior_centres"  # the module that holds trained weights, by name with ":" for "."
_AT_ONCE = 2**22  # numbers of noise made in one go


class Rotation(NamedTuple):
    """A Kronecker-factored basis for one layer, or a dense one if the layer is a single row.

    ``index``, of shape ``(outputs, inputs)``, places the layer's matrix in the flat vector.
    ``left`` and ``right`` hold the axes over its outputs and its inputs.
    """

    index: Tensor  # type: ignore[assignment]  # it hides tuple.index
    left: Tensor
    right: Tensor


@dataclass(frozen=True)
class FactoredNormal:
    """The distribution of ``mean + rotate(scale * noise) + factor @ more_noise``.

    This covers diagonal, low-rank, dense and Kronecker-factored covariances. ``mean`` and ``scale``
    have shape ``(size,)``, and ``factor`` has shape ``(size, rank)``. If ``mirrored``, each odd
    draw is the one before it reflected in the mean, so that whatever is linear averages exactly.
    A ``deflation`` W, of shape ``(size, rank)``, first turns the noise into ``(I - W Wᵀ) noise``:
    this gives a precision that is diagonal plus low rank.
    """

    mean: Tensor
    scale: Tensor
    factor: Tensor | None = None
    rotations: Sequence[Rotation] = ()
    mirrored: bool = False
    deflation: Tensor | None = None

    def draw(self, seed: int, numbers: Sequence[int]) -> Tensor:
        """Return the draws with these numbers, shape ``(len(numbers), size)``."""
        draws = self.mean.new_empty(len(numbers), len(self.mean))
        at_once = 2 * max(1, _AT_ONCE // max(1, len(self.mean)))
        for first in range(0, len(numbers), at_once):
            some, out = np.asarray(numbers[first : first + at_once]), draws[first : first + at_once]
            if self.mirrored:
                pairs, rows = np.unique(some // 2, return_inverse=True)
                signs = out.new_tensor(1 - 2 * (some % 2))[:, None]
                torch.addcmul(self.mean, self._offsets(seed, pairs)[rows], signs, out=out)
            else:
                torch.add(self.mean, self._offsets(seed, some), out=out)
        return draws

    @property
    def noise_size(self) -> int:
        """How many standard normal numbers make one draw."""
        return len(self.mean) + (0 if self.factor is None else self.factor.shape[1])

    def spread_(self, noise: Tensor) -> Tensor:
        """Turn noise, ``(draws, noise_size)``, into offsets from the mean, in its own memory."""
        size = len(self.mean)
        offsets = noise[:, :size]
        if self.deflation is not None:
            offsets.addmm_(offsets @ self.deflation, self.deflation.T, alpha=-1)
        offsets.mul_(self.scale)
        for index, left, right in self.rotations:
            offsets[:, index] = left @ (offsets[:, index] @ right.T)
        if self.factor is not None:
            offsets.addmm_(noise[:, size:], self.factor.T)
        return offsets

    def _offsets(self, seed: int, numbers: np.ndarray) -> Tensor:
        noise = self.mean.new_empty(len(numbers), self.noise_size)
        # Files hold the seed, and NumPy promises that this generator's stream will never change.
        generator = np.random.RandomState(0)
        for row, number in zip(noise, numbers, strict=True):
            generator.seed([seed, number])
            row.copy_(torch.from_numpy(generator.standard_normal(self.noise_size)))
        return self.spread_(noise)


@dataclass(frozen=True)
class Mixture:
    """Draws that take turns among Gaussians over one flat vector.

    ``places`` gives, for each site, its offset in the vector and its shape.
    """

    components: Sequence[FactoredNormal]
    seed: int
    places: Mapping[str, tuple[int, tuple[int, ...]]] = field(default_factory=dict)

    def vectors(self, numbers: Sequence[int]) -> Tensor:
        """Return the flat draws with these numbers."""
        count, mean = len(self.components), self.components[0].mean
        if count == 1:
            return self.components[0].draw(self.seed, numbers)
        vectors = mean.new_empty(len(numbers), len(mean))
        for turn, component in enumerate(self.components):
            rows = [row for row, number in enumerate(numbers) if number % count == turn]
            vectors[rows] = component.draw(self.seed, [numbers[row] for row in rows])
        return vectors

    def sites(self, numbers: Sequence[int]) -> dict[str, Tensor]:
        """Return the draws with these numbers, by site."""
        vectors = self.vectors(numbers)
        return {
            name: vectors[:, offset : offset + math.prod(shape)].reshape(len(numbers), *shape)
            for name, (offset, shape) in self.places.items()
        }


class Draws(Mapping[str, Tensor]):
    """Site name to draws, with draws first. Sites in the ``mixture`` are made on demand."""

    def __init__(
        self, count: int, stored: Mapping[str, Tensor], mixture: Mixture | None = None
    ) -> None:
        self.count, self.stored, self.mixture = count, dict(stored), mixture
        self.shapes = (
            {name: shape for name, (_, shape) in mixture.places.items()} if mixture else {}
        )
        self.shapes |= {name: tuple(value.shape[1:]) for name, value in stored.items()}
        self.numbers_per_draw = sum(map(math.prod, self.shapes.values()))

    def take(self, numbers: Sequence[int]) -> dict[str, Tensor]:
        """Return some draws of every site."""
        is_run = isinstance(numbers, range) and numbers.step == 1
        rows = slice(numbers[0], numbers[-1] + 1) if is_run else list(numbers)
        made = self.mixture.sites(numbers) if self.mixture else {}
        return made | {name: value[rows] for name, value in self.stored.items()}

    def __getitem__(self, name: str) -> Tensor:
        if name in self.stored:
            return self.stored[name]
        size = self.count * math.prod(self.shapes[name])
        check_fits(8 * size, f"All draws of {name!r}", "Prediction does not need them at once.")
        return torch.cat([self.take([number])[name].clone() for number in range(self.count)])

    def __contains__(self, name: object) -> bool:
        return name in self.shapes

    def __iter__(self) -> Iterator[str]:
        return iter(self.shapes)

    def __len__(self) -> int:
        return len(self.shapes)

    def __repr__(self) -> str:
        return f"Draws({self.count} of {self.shapes})"


class Outline(NamedTuple):
    """What the fit saw of its model, which a call without targets would not show.

    Attributes
    ----------
    observed
        The observed sites.
    target
        The one that observes ``y``: None if there was no ``y``, and empty if no site observes it.
    plates
        The size of each plate around each site.
    has_rows, is_closed
        Whether it was fitted by rows, and whether it was called with no argument.
    columns
        Those of ``x``, if it was a frame and the model is a general one.
    censored
        The masked sites that share their plates with other terms, if there was a ``y``.
    digests
        A checksum of each array among a general model's arguments, to know them again.
    """

    observed: Sequence[str] = ()
    target: str | None = None
    plates: Mapping[str, Mapping[str, int]] = {}
    has_rows: bool = True
    is_closed: bool = False
    columns: Sequence[str] | None = None
    censored: Sequence[str] = ()
    digests: Sequence[int] = ()


@dataclass(frozen=True, eq=False)
class FitResult:
    """All that a fit found. ``Posterior`` explains the public fields.

    Attributes
    ----------
    constants
        The modules' buffers and frozen weights, as they were at the fit. Large frozen weights
        share the modules' memory.
    gaussian
        What the draws were taken from, if they are stored outright and came from a Gaussian.
    linearised_at
        The sites in which a draw is expanded to first order, and the point of expansion.
    centre, state
        What a warm start continues from, if not from a draw: sites, and the method's own state.
    extension
        How the method extended a ``BNN``, for instance by a prior function.
    schema
        The form of the input, unless the draws have never met one.
    extent
        Roughly where the training rows lie, which is where a file probes its model.
    findings
        What was measured of the fit's soundness; each has the fields of a ``Finding``.
    """

    draws: Draws
    points: dict[str, Tensor] = field(default_factory=dict)
    chains: int = 1
    method: str = "adopted"
    engine: str | None = None
    stats: dict[str, np.ndarray] = field(default_factory=dict)
    history: dict[str, np.ndarray] = field(default_factory=dict)
    info: dict[str, Any] = field(default_factory=dict)
    constants: dict[str, Tensor] = field(default_factory=dict)
    linearised_at: dict[str, Tensor] = field(default_factory=dict)
    centre: dict[str, Tensor] = field(default_factory=dict)
    state: dict[str, Tensor] = field(default_factory=dict)
    extension: dict[str, Any] | None = None
    schema: Schema | None = None
    extent: Extent | None = None
    outline: Outline = field(default_factory=Outline)
    findings: Sequence[tuple[str, float, str, str]] = ()
    gaussian: Mixture | None = None

    @property
    def prior_centres(self) -> dict[str, Tensor]:
        """The weights that priors were centred on, by site, and any spread that they were given."""
        split = [(name.partition(f".{CENTRES}.")[2], v) for name, v in self.constants.items()]
        return {name.replace(":", "."): value for name, value in split if name}

    def values(self, number: int) -> dict[str, Tensor]:
        """Return all that the model needs to run as one draw."""
        draw = {name: value[0] for name, value in self.draws.take([number]).items()}
        return self.constants | self.points | draw

    def check_sites(self, sites: Mapping[str, Site], constants: Mapping[str, Tensor]) -> None:
        """Refuse a model for whose sites, or constants, this has no values of the right shape."""
        known = {n: tuple(v.shape) for n, v in (self.points | self.constants).items()}
        known |= self.draws.shapes
        wrong = {
            n: tuple(s.shape) for n, s in sites.items() if n not in known or not s.takes(known[n])
        }
        if self.constants:
            wrong |= {n: tuple(v.shape) for n, v in constants.items() if known.get(n) != v.shape}
        if wrong:
            found = {name: known.get(name, "missing") for name in wrong}
            cure = (
                "" if self.outline.has_rows else " If they belong to new rows, name them in redraw."
            )
            raise ValueError(
                f"These draws are for another model. This one needs the shapes {wrong}, and the "
                f"posterior has {found}.{cure}"
            )
