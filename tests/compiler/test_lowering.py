import gc
import weakref

import jax
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from bayesnets.compiler.lowering import lower, to_jax, to_torch
from bayesnets.compiler.lowering.registry import RULES
from bayesnets.compiler.tracing import trace
from bayesnets.errors import CompilationError


@pytest.fixture(autouse=True, scope="module")
def _wide_dtypes():
    with jax.enable_x64(True):
        yield


def run(tape, *inputs):
    results = lower(tape)([to_jax(c) for c in tape.constants], [to_jax(x) for x in inputs])
    return [to_torch(result) for result in results]


def descent(x, y):
    def step(w):
        w = w.detach().requires_grad_()
        (grad,) = torch.autograd.grad((x @ w - y).square().mean(), w)
        return [w - 0.2 * grad]

    return step


def test_one_program_loops_over_chains_and_serves_other_data():
    generator = torch.Generator().manual_seed(0)
    first, second = torch.randn(2, 40, 4, dtype=torch.float64, generator=generator)
    starts = first[:5, :3]
    tapes = [trace(descent(rows[:, :3], rows[:, 3]), [starts[0]]) for rows in (first, second)]
    assert tapes[0].signature == tapes[1].signature

    step, constants = lower(tapes[0]), [to_jax(c) for c in tapes[1].constants]
    fit = jax.vmap(lambda w: jax.lax.fori_loop(0, 300, lambda _, w: step(constants, [w])[0], w))
    exact = torch.linalg.lstsq(second[:, :3], second[:, 3]).solution
    torch.testing.assert_close(to_torch(jax.jit(fit)(to_jax(starts))), exact.expand(5, 3))


def test_the_lowered_function_holds_no_tensor():
    data, example = torch.ones(3), torch.zeros(3)
    tape = trace(lambda x, data=data: [x * data + data.exp()], [example])
    storages = [weakref.ref(t.untyped_storage()) for t in (data, example, *tape.constants)]
    function = lower(tape)
    del data, example, tape
    gc.collect()
    assert [storage() for storage in storages] == [None] * 4
    assert function([to_jax(torch.ones(3))] * 2, [to_jax(torch.ones(3))])[0].tolist() == [2] * 3


def test_products_keep_full_precision():
    x = torch.ones(1, 1, 2, 2)
    function = lower(trace(lambda x: [x[0, 0] @ x[0, 0], torch.conv2d(x, x)], [x]))
    program = str(jax.make_jaxpr(function)([], [to_jax(x)]))
    assert program.count("precision=(Precision.HIGHEST, Precision.HIGHEST)") == 2


def masked_write(x):
    y = x.clone()
    y[x > 0] = x[0].repeat(2)
    return y


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: torch.linalg.matrix_exp(x), "no rule for aten.linalg_matrix_exp"),
        (lambda x: x.half() * 2, "float16"),
        (lambda x: (x * 1j).abs(), "complex64"),
        (lambda x: x.topk(1, sorted=False)[0], "sorted=False"),
        (masked_write, "under a mask"),
    ],
)
def test_lower_itself_refuses(function, reason):
    tape = trace(lambda x: [function(x)], [torch.ones(2, 2)])
    with pytest.raises(CompilationError, match=reason):
        lower(tape)


def test_an_argument_that_a_rule_does_not_know_is_refused(monkeypatch):
    monkeypatch.setitem(RULES, "aten.add.Tensor", lambda out, x, y: x + y)
    with pytest.raises(CompilationError, match="alpha"):
        lower(trace(lambda x: [x.add(x, alpha=2)], [torch.ones(2)]))


@pytest.mark.parametrize("label", [-1, 3])
def test_a_label_out_of_range_gives_nan(label):
    table = torch.arange(3.0)

    def look_up(k):
        return [table.gather(0, k), table.index_select(0, k), table[k.abs() * 3]]

    results = run(trace(look_up, [torch.tensor([0])]), torch.tensor([label]))
    assert torch.cat(results).isnan().all()


windows = st.tuples(
    *[st.builds(slice, st.integers(0, 2), st.integers(2, 4), st.integers(1, 3))] * 3
)
orders = st.permutations(range(3))


@given(orders, st.lists(st.tuples(orders, windows), min_size=1, max_size=3))
def test_writes_through_any_views_match_torch(stored, writes):
    def function(x):
        x = x.detach().requires_grad_()
        y = x.permute(stored) * 2
        views = [y.permute(order)[window] for order, window in writes]
        for number, view in enumerate(views):
            view.mul_(number + 2).add_(x[0, 0, 1])
        return [y, *views, *torch.autograd.grad(y.square().sum(), x)]

    x = torch.arange(24.0).view(2, 3, 4)
    torch.testing.assert_close(run(trace(function, [x * 0]), x), function(x))


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int64, torch.float, torch.double])
def test_conversion_keeps_values_and_shares_no_memory(dtype):
    table = torch.arange(600).view(20, 30).to(dtype)
    for tensor in (table.t(), table[1, 1], table[:0], table[1].expand(2, 30), table):
        original = tensor.clone()
        with jax.enable_x64(False):
            array = to_jax(tensor)
        torch.testing.assert_close(to_torch(array), original)
    table.zero_()
    to_torch(array).zero_()
    torch.testing.assert_close(to_torch(array), original)
