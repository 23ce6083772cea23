"""Whatever a DataLoader's options, the evidence is that of its rows, each counted once."""

import random

import numpy as np
import pytest
import torch
from torch.utils import data
from torch.utils.data import DataLoader

import bayesnets as bn
from bayesnets.model.inputs import Batch
from bayesnets.runtime.data import Stream
from bayesnets.runtime.loaders import Loader
from bayesnets.runtime.seeds import Seed
from tests.problems import fit, seeded

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*fork.*", "ignore:This DataLoader will create", "ignore:Length of IterableDataset"
)

N = 23
X = torch.linspace(-1, 2, N)[:, None]
Y = 0.7 * X[:, 0] + 0.3 * torch.arange(N).sin()
ROWS = data.TensorDataset(X, Y)


def assert_conjugate(loader, rows=slice(None), y=None, net=None):
    net = net or torch.nn.Linear(1, 1, bias=False)
    model = bn.BNN(net, bn.nn.Gaussian(0.5), bn.nn.NormalPrior(1.0))
    method = bn.infer.Laplace(draws=4000)
    torch.nn.init.zeros_(net.weight)
    precision = 1 + X[rows].square().sum() / 0.25
    net.weight.data += X[rows, 0] @ Y[rows] / 0.25 / precision
    posterior = bn.fit(model, loader, y, method=method, init="trained", seed=0)
    noise = torch.distributions.MultivariateNormal(
        0 * Y[rows], X[rows] @ X[rows].T + 0.25 * torch.eye(len(Y[rows]))
    )
    assert posterior.info["log_evidence"] == pytest.approx(float(noise.log_prob(Y[rows])), abs=1e-3)
    assert float(posterior.draws["weight"].std()) == pytest.approx(
        float(precision) ** -0.5, rel=0.05
    )


class Iterated(data.IterableDataset):
    def __init__(self, shares):
        self.shares = shares

    def __iter__(self):
        worker = data.get_worker_info() if self.shares else None
        return (ROWS[i] for i in range(N) if not worker or i % worker.num_workers == worker.id)


class Cursor(data.IterableDataset):
    def __iter__(self):
        self.at = -1
        return self

    def __next__(self):
        self.at += 1
        if self.at == N:
            raise StopIteration
        return ROWS[self.at]


class SomeBatches:
    def __iter__(self):
        return iter(torch.randperm(N)[:20].reshape(4, 5))


def stacked(rows):
    return [np.stack(side) for side in zip(*rows, strict=True)]


WHOLE = {
    "drop_last": lambda: DataLoader(ROWS, 10, drop_last=True),
    "all dropped": lambda: DataLoader(ROWS, 50, shuffle=True, drop_last=True),
    "single rows": lambda: DataLoader(ROWS, 1),
    "no batches": lambda: DataLoader(ROWS, None),
    "no batches, column": lambda: DataLoader(data.TensorDataset(X, Y[:, None]), None),
    "ready batches": lambda: DataLoader(list(zip(X.split(9), Y.split(9), strict=True)), None),
    "sliced": lambda: DataLoader(ROWS, None, sampler=data.BatchSampler(range(N), 10, True)),
    "batch_sampler": lambda: DataLoader(ROWS, batch_sampler=[[0, 1], list(range(2, N))]),
    "replacement": lambda: DataLoader(ROWS, 8, sampler=data.RandomSampler(ROWS, True, 99)),
    "num_samples": lambda: DataLoader(ROWS, 8, sampler=data.RandomSampler(ROWS, num_samples=5)),
    "weighted": lambda: DataLoader(ROWS, 8, sampler=data.WeightedRandomSampler([2] * N, 99)),
    "distributed": lambda: DataLoader(ROWS, 8, sampler=data.DistributedSampler(ROWS, 4, 1)),
    "collate": lambda: DataLoader(ROWS, 8, collate_fn=stacked),
    "cursor": lambda: DataLoader(Cursor(), 10, drop_last=True),
    "persistent": lambda: DataLoader(ROWS, 8, True, num_workers=1, persistent_workers=True),
    "duplicated": lambda: DataLoader(Iterated(shares=False), 8, num_workers=2),
    "shared out": lambda: DataLoader(Iterated(shares=True), 8, num_workers=2),
}


@pytest.mark.parametrize("name", [name for name in WHOLE if name != "shared out"])
def test_the_posterior_is_the_conjugate_one(name):
    assert_conjugate(WHOLE[name]())


@pytest.mark.parametrize("name", WHOLE)
def test_each_member_sees_each_row_once_an_epoch(name):
    def convert(x, y):
        return Batch.of(torch.as_tensor(x), torch.as_tensor(y), torch.float32)

    stream = Stream(Loader(WHOLE[name]()), convert)
    sources = [stream.minibatches(stream.batch_size, Seed(member)) for member in range(2)]
    steps = len(list(stream.sweep(N)))
    turns = [[source(step, 1) for source in sources] for step in range(steps)]
    for batches in zip(*turns, strict=True):
        assert torch.equal(torch.cat([b.x.flatten() for b in batches]).sort()[0], X[:, 0])
        assert sum(b.weight.sum() for b in batches) / steps == pytest.approx(N)


def by_class(rows, seed):
    rng = np.random.default_rng(seed)
    y = np.sort(rng.integers(3, size=rows))
    return torch.tensor(1.5 * np.eye(3)[y] + rng.normal(size=(rows, 3))).float(), torch.tensor(y)


class Chained(data.IterableDataset):
    def __init__(self, *columns):
        self.columns = columns

    def __iter__(self):
        return zip(*self.columns, strict=True)


@pytest.mark.parametrize("method", [bn.infer.IVON, bn.infer.SWAG])
def test_rows_stored_class_by_class_give_the_true_probabilities(method):
    loader, (x, _) = DataLoader(data.TensorDataset(*by_class(3000, 0)), 16), by_class(300, 1)
    model = bn.BNN(seeded(bn.nn.MLP, 3, (8,), 3), bn.nn.Categorical())
    posterior = fit(model, loader, method=method(steps=1500))
    assert np.abs(posterior.predict(x).probs - (1.5 * x).softmax(1).numpy()).mean() < 0.04


def test_sorted_rows_that_cannot_be_shuffled_are_named():
    (x, y), order = by_class(600, 0), seeded(torch.randperm, 600)
    model, method = bn.BNN(torch.nn.Linear(3, 3), bn.nn.Categorical()), bn.infer.MAP(steps=40)
    with pytest.warns(bn.errors.ConvergenceWarning, match="sorted by their targets"):
        bn.fit(model, DataLoader(Chained(x, y), 16), method=method, seed=0)
    assert bn.fit(model, DataLoader(Chained(x[order], y[order]), 16), method=method).check().ok


def test_a_subset_is_deliberate():
    some = torch.arange(3, 15)
    assert_conjugate(DataLoader(ROWS, 5, sampler=data.SubsetRandomSampler(some)), some)


@pytest.mark.parametrize(
    ("options", "name", "rows"),
    [
        ({"sampler": data.WeightedRandomSampler(range(N), 99)}, "Weighted", slice(1, None)),
        ({"sampler": [0, 1, 2, 2, 2]}, "list", slice(3)),
        ({"batch_sampler": SomeBatches()}, "SomeBatches", slice(None)),
    ],
)
def test_a_sampler_that_would_change_the_likelihood_is_named(options, name, rows):
    with pytest.warns(UserWarning, match=f"sampler, a {name}"):
        assert_conjugate(DataLoader(ROWS, **options), rows)


def test_y_names_the_target_in_dicts():
    class Net(torch.nn.Linear):
        def forward(self, x):
            assert list(x) == ["dose"]
            return super().forward(x["dose"])

    loader = DataLoader([{"dose": x, "effect": y} for x, y in ROWS], 8)
    assert_conjugate(loader, y="effect", net=Net(1, 1, bias=False))
    for wrong in (None, "label"):
        with pytest.raises(ValueError, match=r"keys \['dose', 'effect'\]"):
            assert_conjugate(loader, y=wrong)


@pytest.mark.parametrize("is_subset", [False, True])
def test_a_seed_repeats_an_augmented_fit_and_no_generator_moves(is_subset, tmp_path):
    def augmented(rows):
        x, y = data.default_collate(rows)
        return x + torch.rand(()) + random.random() + np.random.rand(), y  # noqa: NPY002

    def states():
        torchs = [state.tolist() for state in (generator.get_state(), torch.get_rng_state())]
        return torchs, random.getstate(), repr(np.random.get_state())  # noqa: NPY002

    def fit(**options):
        method = bn.infer.MAP(steps=7)
        return bn.fit(model, loader, method=method, seed=0, **options).draws["weight"]

    generator = torch.Generator()
    sampler = data.SubsetRandomSampler(range(20), generator) if is_subset else None
    loader = DataLoader(ROWS, 8, not is_subset, sampler, collate_fn=augmented, generator=generator)
    model = bn.BNN(torch.nn.Linear(1, 1), bn.nn.Gaussian(0.5))
    before, first = states(), fit(checkpoint=tmp_path / "run.nc")
    assert states() == before
    random.random()
    assert torch.equal(fit(), first)
    assert torch.equal(fit(checkpoint=tmp_path / "run.nc"), first)
