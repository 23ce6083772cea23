"""The check of indices that a GPU needs, against the errors that torch raises on a CPU."""

import pyro.distributions as dist
import pytest
import torch
import torch.nn.functional as F

import bayesnets as bn
from bayesnets.model.indices import CheckedIndices
from tests.model.models import normal, observe
from tests.problems import brief, fit

TABLE = torch.arange(24.0).reshape(2, 3, 4)
USES = {
    "first axis": lambda i: TABLE[i],
    "last axis": lambda i: TABLE[..., i],
    "two axes": lambda i: TABLE[0 * i, :, i],
    "after a mask": lambda i: TABLE[TABLE[..., 0] < 5, i],
    "assignment": lambda i: TABLE.clone().index_put_((0 * i, i), torch.tensor(1.0)),
    "embedding": lambda i: F.embedding(i, TABLE[0]),
    "bag": lambda i: F.embedding_bag(i[None], TABLE[0]),
    "select": lambda i: TABLE.index_select(-1, i),
    "gather": lambda i: TABLE[:, :, 0].gather(1, i[:, None]),
    "scatter": lambda i: torch.zeros(3).scatter_add(0, i, torch.ones(2)),
    "add": lambda i: torch.zeros(3).index_add_(0, i, torch.ones(2)),
    "fill": lambda i: TABLE.index_fill(1, i, 0.0),
    "sparse": lambda i: TABLE.to_sparse().index_select(1, i).to_dense(),
    "put": lambda i: torch.zeros(3).put_(i, torch.ones(2)),
    "take": lambda i: TABLE[0, 0].take(i),
    "classes": lambda i: F.cross_entropy(TABLE[:, 0], i, ignore_index=-2),
    "pixels": lambda i: F.cross_entropy(TABLE[..., :1], i[:, None], ignore_index=5),
    "mapped": lambda i: torch.vmap(lambda table: table[i])(TABLE),
}


@pytest.mark.parametrize("name", USES)
def test_it_refuses_just_what_the_cpu_refuses(name):
    for value in range(-6, 7):
        index = torch.tensor([1, value])
        try:
            expected = USES[name](index)
        except (IndexError, RuntimeError):
            with CheckedIndices(), pytest.raises(IndexError, match=r"out of bounds for size \d$"):
                USES[name](index)
        else:
            with CheckedIndices():
                assert torch.equal(USES[name](index), expected)


def test_narrow_labels_may_index_many_classes():
    with CheckedIndices():
        assert F.nll_loss(-torch.arange(300.0)[None], torch.tensor([200], dtype=torch.uint8)) == 200


def test_the_rows_that_a_file_invents_are_checked_too(monkeypatch, tmp_path):
    def model(x, y=None):
        observe(dist.Normal(normal("effects", 6)[x[:, 0] + x[:, 1]], 1.0), x, y)

    class Card(CheckedIndices):
        """Stands below the checks, and notes what they let through."""

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            try:
                return super().__torch_dispatch__(op, types, args, kwargs)
            except IndexError as error:
                aborted.extend([op] * ("out of bounds" in str(error)))  # and not a wrong dtype
                raise

    x, aborted = torch.tensor([[0, 0], [0, 1], [0, 2], [0, 3], [4, 0], [4, 1]] * 5), []
    monkeypatch.setattr("bayesnets.model.indices.nullcontext", CheckedIndices)
    with Card():
        fit(model, x, torch.randn(30), method=brief("map")).save(tmp_path / "posterior.nc")
        assert not aborted
        with pytest.raises(IndexError):
            TABLE[x]
    assert aborted


@pytest.mark.parametrize("engine", ["eager", "compiled"])
def test_fits_and_predictions_are_the_same_under_it(engine, monkeypatch):
    tokens = torch.arange(90) % 3
    model = bn.BNN(torch.nn.Embedding(3, 3), bn.nn.Categorical())

    def fitted(x):
        return fit(model, x, tokens, method=brief("svi"), engine=engine)

    expected = fitted(tokens).predict(tokens, engine=engine).probs
    monkeypatch.setattr("bayesnets.model.indices.nullcontext", CheckedIndices)
    posterior = fitted(tokens)
    assert posterior.predict(tokens, engine=engine).probs == pytest.approx(expected)
    for use in (fitted, posterior.predict):
        with pytest.raises(ValueError, match="index 3 is out of bounds for size 3"):
            use(torch.cat([tokens[1:], torch.tensor([3])]))
