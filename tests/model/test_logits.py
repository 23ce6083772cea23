"""Probabilities that are passed as logits, and classes on the wrong axis, are noticed."""

import pyro
import pyro.distributions as dist
import pytest
import torch
from torch import nn

import bayesnets as bn
from bayesnets.nn import BayesianConv2d, BayesianLinear, Bernoulli, Categorical, to_posterior
from tests.problems import fit, seeded

pytestmark = pytest.mark.filterwarnings("error")
X = seeded(torch.randn, 30, 2)
Y = (X[:, 0] > 0).long()
BRIEF = bn.infer.MAP(steps=0)


class Then(nn.Module):
    def __init__(self, layer, function):
        super().__init__()
        self.layer, self.function = layer, function

    def forward(self, x):
        return self.function(self.layer(x))


@pytest.mark.parametrize(
    ("outputs", "squash"),
    [
        (1, nn.Sigmoid()),
        (1, lambda z: 1 / (1 + (-z).exp())),
        (1, lambda z: z.sigmoid().squeeze(-1).clamp(1e-4, 1 - 1e-4)),
        (3, nn.Softmax(-1)),
        (3, lambda z: z.log_softmax(-1).exp()),
        (2, torch.sigmoid),
    ],
)
def test_a_squashed_output_is_refused(outputs, squash):
    likelihood = Bernoulli() if outputs == 1 else Categorical()
    net = Then(seeded(bn.nn.MLP, 2, (8, 8), outputs), squash)
    with pytest.raises(ValueError, match=r"takes logits.*Remove the last sigmoid"):
        fit(bn.BNN(net, likelihood), X, Y, method=BRIEF)
    with pytest.raises(ValueError, match="takes logits"):
        to_posterior(Then(seeded(BayesianLinear, 2, outputs), squash), likelihood, X[:1])


def test_sound_logits_pass_even_if_they_lie_in_the_unit_interval():
    small = nn.Linear(2, 1)
    small.weight.data, small.bias.data = torch.full((1, 2), 0.1), torch.tensor([0.5])
    assert 0 < small(X).min() < small(X).max() < 1
    for model in (
        bn.BNN(small, Bernoulli()),
        bn.BNN(Then(small, torch.sigmoid), lambda p: dist.Bernoulli(probs=p)),
        bn.BNN(Then(seeded(nn.Linear, 2, 3), nn.LogSoftmax(-1)), Categorical()),
        bn.BNN(nn.Sequential(small, nn.Sigmoid(), seeded(nn.Linear, 1, 1)), Bernoulli()),
    ):
        fit(model, X, Y, method=BRIEF)


def test_a_hand_written_model_is_warned():
    def model(x, y=None):
        w = pyro.sample("w", dist.Normal(torch.zeros(2), 1.0).to_event(1))
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Bernoulli(logits=(x @ w).sigmoid()), obs=y)

    with pytest.warns(UserWarning, match="given probabilities"):
        fit(model, X, Y, method=BRIEF)


CHANNELS_FIRST = {
    "image": lambda classes: (nn.Conv2d(1, classes, 1), (1, 4, 4), (4, 4)),
    "upsampled": lambda classes: (
        nn.Sequential(nn.Conv2d(1, classes, 1, 2), nn.Upsample(4), nn.LogSoftmax(1)),
        (1, 4, 4),
        (4, 4),
    ),
    "signal": lambda classes: (Then(nn.Conv1d(2, classes, 1), lambda z: 2 * z), (2, 4), (4,)),
    "tokens": lambda classes: (
        Then(nn.Linear(2, classes), lambda z: z.mT.contiguous()),
        (4, 2),
        (4,),
    ),
}


@pytest.mark.parametrize("name", CHANNELS_FIRST)
@pytest.mark.parametrize("classes", [3, 4])
def test_classes_on_axis_1_are_named_and_the_cure_works(name, classes):
    net, row, target = seeded(CHANNELS_FIRST[name], classes)
    x, y = seeded(torch.randn, 10, *row), seeded(torch.randint, classes, (10, *target))
    cure = r"axis 1 .*output.movedim\(1, -1\)"
    with pytest.warns(match=cure) if classes == 4 else pytest.raises(ValueError, match=cure):
        fit(bn.BNN(net, Categorical()), x, y, method=BRIEF)
    fit(bn.BNN(Then(net, lambda z: z.movedim(1, -1)), Categorical()), x, y, method=BRIEF)


def test_a_choice_among_positions_is_no_mistake():
    x, y = seeded(torch.randn, 10, 3, 5), seeded(torch.randint, 5, (10, 2))
    fit(bn.BNN(seeded(nn.Conv1d, 3, 2, 1), Categorical()), x, y, method=BRIEF)


def test_bayesian_layers_are_checked_without_targets():
    with pytest.warns(UserWarning, match="axis 1"):
        to_posterior(seeded(BayesianConv2d, 1, 3, 1), Categorical(), torch.ones(2, 1, 4, 5))
