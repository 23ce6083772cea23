"""Compiled maps, loops and chains: what they refuse, and where they run."""

import os
import subprocess
import sys
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from scipy import stats

from bayesnets.compiler import backstop, devices, xla
from bayesnets.compiler.numpyro_kernels import CompiledChains
from bayesnets.errors import CompilationError

WEIGHTS = torch.arange(60.0).view(2, 30)


def run(script, **environment):
    subprocess.run(
        [sys.executable, "-c", script], env=os.environ | environment, check=True, timeout=300
    )


def test_a_map_checks_indices_in_every_call_and_every_draw():
    def function(draw, k):  # no NaN would get through the comparison
        return F.one_hot(k + draw, 3) > 0

    mapped = xla.CompiledMap(function, torch.tensor([0, 1]), torch.tensor([0]))
    assert mapped(torch.tensor([1, 0, 0]), torch.tensor([1])).nonzero()[:, 2].tolist() == [2, 1, 1]
    for label in (2, -1):
        with pytest.raises(ValueError, match=r"index.*out of range"):
            mapped(torch.tensor([0, 1]), torch.tensor([label]))


def test_a_map_takes_labels_that_are_floats_up_to_the_last():
    labels = torch.arange(30.0)
    mapped = xla.CompiledMap(lambda w, k: w[k.long()], WEIGHTS, labels)
    assert torch.equal(mapped(WEIGHTS, labels.flip(0)), WEIGHTS.flip(1))


def test_a_map_runs_only_on_what_was_traced():
    a, b = torch.tensor([1, 2]), torch.tensor([5, 9])
    mapped = xla.CompiledMap(lambda w, x: w[0] + x["a"] - x["b"], WEIGHTS, {"a": a, "b": b})
    assert mapped(WEIGHTS, {"b": b, "a": a}).tolist() == [[-4, -7], [26, 23]]
    for weights, other in [(WEIGHTS, b + 0.5), (WEIGHTS, b[:1]), (WEIGHTS.double(), b)]:
        with pytest.raises(ValueError, match="was compiled for"):
            mapped(weights, {"a": a, "b": other})
    with pytest.raises(ValueError, match="keys"):
        mapped(WEIGHTS, {"a": a, "c": b})


def test_a_loop_raises_for_one_bad_step_among_good_ones():
    def step(total, tick):
        return total + WEIGHTS[0].gather(0, tick[0]), {"total": total}

    def block(chain, number):
        return torch.tensor([1, 30 if (chain, number) == (1, 1) else 2, 3]), torch.zeros(3)

    flat = xla.FlatStep(step, torch.zeros(()), lambda: block(0, 0))
    loop = xla.CompiledLoop(flat, [torch.zeros(())] * 2, block, 6, in_turn=False)
    assert loop.advance(0, 4, [])[0]["total"].tolist() == [[0, 1, 3, 6]] * 2
    with pytest.raises(ValueError, match=r"index.*out of range"):
        loop.advance(4, 6, [])


@pytest.mark.parametrize("leapfrogs", [None, 4])
def test_chains_give_no_probability_to_an_index_out_of_range(leapfrogs):
    def potential(theta):  # a standard normal, which the look-up cuts to (-1, 1)
        return (theta.square() / 2 + torch.zeros(2).gather(0, (theta + 1).floor().long())).sum()

    def chains(*starts):
        options = {"warmup": 100, "target_accept": 0.6, "dense_mass": False, "max_tree_depth": 3}
        starts = [torch.tensor([start]) for start in starts]
        seeds, frames = range(len(starts)), [()] * len(starts)
        return CompiledChains(potential, starts, seeds, frames, leapfrogs=leapfrogs, **options)

    draws = chains(0.99).sample(3000)["theta"][0, 100:]
    assert draws.abs().max() <= 1
    assert float(draws.std()) == pytest.approx(stats.truncnorm(-1, 1).std(), abs=0.04)
    with pytest.raises(ValueError, match="out of range"):
        chains(0.0, 1.5)


def test_the_backstop_allows_for_tf32_only_on_a_card_that_was_asked_for_it(request):
    def tf32(x):
        return (x.view(torch.int32) & -(2**13)).view(torch.float32)

    exact = rounded = torch.randn(64, 64)
    for weight in torch.randn(6, 64, 64) / 8:
        exact, rounded = exact @ weight, tf32(rounded) @ tf32(weight)
    error, cpu, card = (rounded - exact).norm() / exact.norm(), *map(torch.device, ["cpu", "cuda"])
    assert backstop.tolerance(torch.float32, card) < error
    matmul = torch.backends.cuda.matmul
    request.addfinalizer(partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    matmul.fp32_precision = "tf32"
    assert backstop.tolerance(torch.float32, cpu) < error < backstop.tolerance(torch.float32, card)


def test_the_backstop_runs_torch_without_kernels_that_round():
    def eager(point):
        return [torch.tensor([torch.backends.cudnn.enabled, torch.backends.mkldnn.enabled])]

    backstop.check_agreement(lambda point: ([torch.tensor([False, False])], True), eager, [WEIGHTS])


def test_the_backstop_tells_rounding_at_a_kink_from_a_kink_in_the_wrong_place():
    def check(shift):
        def compiled(point):
            return [(point - 1 + shift > 0).float()], True

        backstop.check_agreement(compiled, lambda point: [(point - 1 > 0).float()], [torch.ones(9)])

    check(2e-7)
    with pytest.raises(CompilationError, match="differ"):
        check(0.01)


def test_a_device_that_jax_lacks_is_refused():
    with pytest.raises(CompilationError, match="'mps'"), devices.running_on(torch.device("mps")):
        pass


def test_work_stays_on_torchs_device_and_a_forked_child_does_not_hang():
    """A second host device stands in for a GPU that JAX prefers."""
    script = """
import os, signal, sys, torch
from bayesnets.runtime import runner
assert "jax" not in sys.modules
import jax, pytest
from bayesnets.compiler import devices, lanes, xla
from bayesnets.errors import CompilationError

jax.config.update("jax_default_device", jax.devices()[1])
places, to_torch, x = set(), devices.to_torch, torch.ones(2, 3)
xla.to_torch = lanes.to_torch = lambda array: places.update(array.devices()) or to_torch(array)
mapped = xla.CompiledMap(torch.add, x, x)
step = xla.FlatStep(lambda s, t: (t, {"t": t}), x[0, 0], lambda: x[0])
loop = xla.CompiledLoop(step, [x[0, 0]] * 2, lambda *_: x[0], 3, False)
loop.advance(0, 3, [3])
assert places == {jax.devices()[0]}, places

if hasattr(os, "fork"):
    if not os.fork():
        signal.alarm(60)
        for work in (lambda: mapped(x, x), lambda: xla.CompiledMap(torch.mul, x, x)):
            with pytest.raises(CompilationError, match="forked"):
                work()
        os._exit(0)
    assert os.wait()[1] == 0
    assert mapped(x, x).sum() == 24
"""
    run(script, XLA_FLAGS="--xla_force_host_platform_device_count=2", JAX_PLATFORMS="cpu")
