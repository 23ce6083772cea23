import copy
import math
import subprocess
import sys

import numpy as np
import pyro.distributions as dist
import pytest
import torch
from torch import nn

from bayesnets.compiler.tracing import trace
from bayesnets.compiler.tracing.tape import Slot, replace
from bayesnets.errors import CompilationError

X = torch.tensor([1.0, 2.0, 3.0])


def replay(tape, *inputs):
    """Run a tape with torch itself."""
    values = dict(zip(tape.constant_slots + tape.inputs, [*tape.constants, *inputs], strict=True))
    for op, args, kwargs, slots in tape.nodes:
        args, kwargs = replace([args, kwargs], Slot, values.get)
        result = op(*args, **kwargs)
        values.update(zip(slots, [result] if torch.is_tensor(result) else result, strict=True))
    return [values[slot] for slot in tape.outputs]


def assert_generalises(function):
    other = torch.tensor([-4.0, 0.5, 7.0])
    torch.testing.assert_close(replay(trace(function, [X]), other), function(other))


def gradient(function):
    def differentiate(x):
        x = x.detach().requires_grad_()
        return list(torch.autograd.grad(function(x).sum(), x))

    return differentiate


def test_dead_code_goes_and_constant_code_is_folded():
    tape = trace(lambda x: [(x.sin(), X.cos() * x, x * X.exp())[2]], [X])
    assert [str(node.op) for node in tape.nodes] == ["aten.mul.Tensor"]
    torch.testing.assert_close(tape.constants, [X.exp()])


def test_a_broadcast_constant_keeps_its_true_size():
    tape = trace(lambda x: [x * X.expand(1000, 3)], [X])
    assert [constant.numel() for constant in tape.constants] == [3]


def test_outputs_may_be_inputs_or_constants():
    assert_generalises(lambda x: [x, X, torch.ones(2), x])


def test_inputs_that_alias_each_other_or_a_constant_stay_apart():
    tape = trace(lambda a, b, c: [a + 10 * b + 100 * c + 1000 * X], [X, X, X[:1].expand(3)])
    assert replay(tape, *torch.eye(3))[0].tolist() == [1001, 2010, 3100]


def rebound(x):
    holder = torch.zeros(3)
    holder.data = x * 2
    return holder


@pytest.mark.parametrize(
    "alias",
    [
        lambda x: x.data,
        lambda x: x.detach(),
        lambda x: nn.Parameter(x),
        lambda x: x.as_subclass(torch.Tensor),
        lambda x: torch.as_tensor(x),
        lambda x: torch.Tensor(x),
        lambda x: copy.copy(x),
        lambda x: gradient(torch.exp)(x)[0],
        lambda x: torch.vmap(lambda v: dist.Normal(v, 1.0).log_prob(v * 2))(x),
        lambda x: torch.func.grad(lambda v: dist.Normal(v, 1.0).log_prob(v * 2).sum())(x),
        rebound,
    ],
)
def test_a_new_object_for_a_traced_value_is_not_a_constant(alias):
    assert_generalises(lambda x: [alias(x + 1).detach() * 2])


def test_a_constant_is_recorded_as_it_was_when_used():
    def function(x):
        scale = torch.tensor([1.0, 2.0, 3.0])
        first = x * scale
        scale[1:] += 5
        return [first, x * scale]

    assert_generalises(function)


def test_signature_ignores_numbers_in_tensors_and_dead_code():
    first = trace(lambda x: [x * X + math.nan], [X])
    second = trace(lambda x: [(x.cos(), x * (X + 1) + float("nan"))[1]], [-X])
    assert {first.signature} == {second.signature}


def test_signature_tells_different_functions_apart():
    functions = [
        lambda x, y: [x * 0.0],
        lambda x, y: [x * -0.0],
        lambda x, y: [y * 0.0],
        lambda x, y: [x + 0.0],
        lambda x, y: [x * X],
        lambda x, y: [x * X[:1]],
        lambda x, y: [x * X.long()],
        lambda x, y: [x.add(y)],
        lambda x, y: [x.add(y, alpha=2)],
        lambda x, y: [x, y],
        lambda x, y: [y, x],
    ]
    examples = [[X, X], [X, X.double()], [X[None], X]]
    signatures = {trace(f, inputs).signature for f in functions for inputs in examples}
    assert len(signatures) == len(functions) * len(examples)


LEAKS = {
    "item": lambda x: x[0].item(),
    "tolist": lambda x: x.tolist(),
    "numpy": lambda x: x.detach().numpy(),
    "NumPy": lambda x: np.asarray(x),
    "another array library": lambda x: np.from_dlpack(x),
    "bool": lambda x: 1.0 if x.sum() > 0 else 2.0,
    "float": lambda x: math.exp(x[0]),
    "int": lambda x: int(x[0]),
    "range": lambda x: list(range(x[0].long())),
    "torch.tensor": lambda x: torch.tensor([x[0], x[1]]),
    "on a list": lambda x: x.new_tensor([[x[0]], [x[1]]]),
    "changes during": lambda x: torch.Tensor([x[0], x[1]]),
    "indexes by a list": lambda x: X[None][:, [x[0].long(), x[1].long()]],
    "index, a size or": lambda x: X[: x[0].long()].sum(),
    "splits": lambda x: X.tensor_split(x[:1].long())[0].sum(),
    "Python number": lambda x: torch.equal(x, X),
    "an index, a size": lambda x: torch.nn.functional.one_hot(x.long()).sum(),
    "shape depends": lambda x: len(x[x > 1]),
    "nonzero": lambda x: len(x.nonzero()),
    "as_strided": lambda x: x.as_strided((2,), (2,)),
}


@pytest.mark.parametrize("reason", LEAKS)
def test_a_leak_is_refused_only_if_the_value_depends_on_the_inputs(reason):
    def using(value):
        return torch.as_tensor(LEAKS[reason](value)).float().sum()

    with pytest.raises(CompilationError, match=reason):
        trace(lambda x: [x * using(x * 1)], [X])
    assert_generalises(lambda x: [x * using(X * torch.ones_like(x))])


def test_a_leak_in_a_custom_backward_is_refused():
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * x

        @staticmethod
        def backward(ctx, grad):
            return grad * torch.from_numpy(2 * ctx.saved_tensors[0].numpy())

    with pytest.raises(CompilationError, match="numpy"):
        trace(gradient(Square.apply), [X])


def test_a_refusal_stands_even_if_the_model_catches_it():
    def stubborn(x):
        try:
            return [x * x[0].item()]
        except RuntimeError:
            return [x]

    with pytest.raises(CompilationError, match="item"):
        trace(stubborn, [X])


@pytest.mark.parametrize("noisy", [lambda x: x + torch.randn(3), torch.randn_like, nn.Dropout()])
def test_random_numbers_are_refused_before_any_is_drawn(noisy):
    state = torch.get_rng_state()
    with pytest.raises(CompilationError, match="random numbers"):
        trace(lambda x: [noisy(x)], [X])
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    "mutate",
    [
        lambda buffer, x: buffer.add_(1),
        lambda buffer, x: buffer.data[1:].copy_(x[1:]),
        lambda buffer, x: torch.add(x, 1, out=buffer),
        lambda buffer, x: torch._foreach_add_([buffer], 1),
        lambda buffer, x: buffer.unsqueeze_(0),
        lambda buffer, x: setattr(buffer, "data", x),
        lambda buffer, x: torch.from_numpy(buffer.numpy()).add_(x),
        lambda buffer, x: x.add_(1),
    ],
)
def test_a_tensor_that_outlives_the_call_is_left_alone(mutate):
    buffer = torch.zeros(3)
    with pytest.raises(CompilationError, match="outlives"):
        trace(lambda x: [mutate(buffer, x)], [X])
    assert buffer.tolist() == [0, 0, 0]


def test_batch_norm_in_training_mode_is_refused_and_left_alone():
    mean, variance = torch.zeros(1), torch.ones(1)
    with pytest.raises(CompilationError, match="training mode"):
        trace(lambda x: [nn.functional.batch_norm(x[:, None], mean, variance, training=True)], [X])
    assert (mean.item(), variance.item()) == (0, 1)


def test_validation_passes_for_traced_values():
    # This pins torch._is_all_true, the private function through which distributions validate.
    def model(x):
        normal = dist.Normal(0.0, x.exp(), validate_args=True)
        joint = dist.MultivariateNormal(x, x.exp().diag(), validate_args=True)
        return [normal.log_prob(x), joint.log_prob(X)]

    assert_generalises(model)
    assert trace(lambda x: [dist.Normal(0.0, x, validate_args=True).scale], [-X]).nodes == []


def test_the_users_own_errors_pass_through_and_settings_are_restored():
    def settings():
        backends = torch.backends
        return backends.mkldnn.enabled, backends.cudnn.enabled, backends.cuda.flash_sdp_enabled()

    def broken(x):
        assert settings() == (False, False, False)
        return [dist.Normal(0.0, -X, validate_args=True).log_prob(x)]

    before = settings()
    with pytest.raises(ValueError, match="scale"):
        trace(broken, [X])
    assert settings() == before


def test_tracing_imports_nothing_heavy():
    script = """
import sys, torch
from bayesnets.compiler.tracing import trace
def step(x):
    y = torch.distributions.Normal(x.requires_grad_(), 1.0).log_prob(x * 2).relu_()
    return torch.autograd.grad(y.sum(), x)
trace(step, [torch.ones(3)])
print([name for name in ("jax", "sympy", "torch._dynamo") if name in sys.modules])
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"
