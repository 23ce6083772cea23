"""An EmbeddingBag, where its second derivative is needed."""

import numpy as np
import pytest
import torch
from torch import nn

import bayesnets as bn
from bayesnets.model.bags import PlainBags
from tests.problems import fit, seeded

TOKENS = torch.tensor([[0, 3, 3], [4, 4, 4], [2, 4, 1], [1, 0, 2]])


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize("padding", [None, -1])
@pytest.mark.parametrize("offsets", [None, [0, 2, 2, 7], [0, 5, 12]])
def test_bags_are_pooled_as_torch_pools_them(mode, padding, offsets):
    options = {"mode": mode, "padding_idx": padding, "include_last_offset": offsets == [0, 5, 12]}
    bag = seeded(nn.EmbeddingBag, 5, 3, **options)
    tokens, offsets = (TOKENS.flatten(), torch.tensor(offsets)) if offsets else (TOKENS, None)
    factors = torch.linspace(1, 2, 12).view_as(tokens) if mode == "sum" else None
    expected = bag(tokens, offsets, factors)
    with PlainBags():
        torch.testing.assert_close(bag(tokens, offsets, factors), expected)


class Mean(nn.Embedding):
    def forward(self, tokens):
        return super().forward(tokens).mean(1)


def test_laplace_treats_a_bag_as_the_mean_of_its_embeddings():
    rng = np.random.default_rng(0)
    tokens = rng.integers(10, size=(100, 3))
    y = rng.normal(size=10)[tokens].mean(1) + 0.3 * rng.normal(size=100)

    def predicted(kind):
        net = seeded(lambda: nn.Sequential(kind(10, 3), nn.Tanh(), nn.Linear(3, 1)))
        model, laplace = bn.BNN(net, bn.nn.Gaussian()), bn.infer.Laplace(steps=90)
        return fit(model, tokens, y, method=laplace).predict(tokens).draw_means

    np.testing.assert_allclose(predicted(nn.EmbeddingBag), predicted(Mean), atol=0.01)
