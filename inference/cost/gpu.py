"""Speed on a GPU, as ratios to a peer on the same card in the same run. It needs no files.

A step's time is the slope between a short and a long fit, so it leaves out compilation. Only the
quick form runs without a card.
"""

import os
import warnings
from functools import partial

import pyro
import pyro.distributions as dist
import torch
from torch import nn

import bayesnets as bn
from inference.cost import speed
from inference.study import Cells, parser, print_table


def finished(function, *args):
    function(*args)
    if torch.cuda.is_available():
        torch.cuda.synchronize()


def per_step(run, short, long):
    return speed.per_step(partial(finished, run), short, long, repeats=1)


def small_svi(size):
    x, y = torch.randn(927, 8), torch.randn(927)
    ours, compiling = per_step(partial(speed.our_svi, x, y), 512, 512 + 8192 // size)
    return ours, per_step(partial(speed.pyro_svi, x, y), 5, 5 + 200 // size)[0], compiling


def wide(size):
    width = 2048 // size
    return bn.nn.MLP(784, (width, width), 10), torch.randn(20_000 // size, 784), 512 // size


def convolutional(size):
    layers, channels = [], 3
    for width in (64, 64, 128, 128, 256, 256):
        stride = 1 if width // size == channels else 2
        layers += [nn.Conv2d(channels, width // size, 3, stride, 1), nn.BatchNorm2d(width // size)]
        layers, channels = [*layers, nn.ReLU()], width // size
    net = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 10))
    return net, torch.randn(4096 // size, 3, 64, 64), 256 // size


def training(make, members, size):
    net, x, batch = make(size)
    model, y = bn.BNN(net, bn.nn.Categorical()), torch.randint(10, (len(x),))

    def ours(steps):
        options = {"steps": steps, "batch_size": batch}
        kind = partial(bn.infer.Ensemble, members=members) if members > 1 else bn.infer.MAP
        speed.fit(model, x, y, kind(**options))

    def peer(steps):
        speed.plain_loop(net, nn.CrossEntropyLoss(), x, y, steps, batch)

    step, compiling = per_step(ours, 512 // size, 1280 // size)
    return step, members * per_step(peer, 5, 5 + 300 // size)[0], compiling


def prediction(size):
    net, x, _ = wide(size)
    count, weights = 128 // size, dict(net.named_parameters())
    draws = {n: w.detach() + 0.01 * torch.randn(count, *w.shape) for n, w in weights.items()}
    posterior = bn.Posterior.from_draws(bn.BNN(net, bn.nn.Categorical()), draws)

    @torch.no_grad()
    def peer():
        each = ({name: value[n] for name, value in draws.items()} for n in range(count))
        torch.stack([torch.func.functional_call(net, draw, x) for draw in each]).cpu()

    return *(speed.seconds(run, repeats=2) for run in (partial(posterior.predict, x), peer)), None


def grouped_logistic(x, group, groups, y):
    slopes = pyro.sample("slopes", dist.Normal(0.0, 1.0).expand([x.shape[1]]).to_event(1))
    effects = pyro.sample("effects", dist.Normal(0.0, 1.0).expand([groups]).to_event(1))
    pyro.sample("y", dist.Bernoulli(logits=x @ slopes + effects[group]).to_event(1), obs=y)


def leapfrog(size):
    """Four chains side by side, whose trees are all cut at one depth, so that neither waits."""
    import jax
    import numpyro
    import numpyro.distributions as jax_dist

    x, groups = torch.randn(200_000 // size, 50), 1024 // size
    group, y = torch.randint(groups, (len(x),)), torch.bernoulli(x[:, 0].sigmoid())

    def ours(draws):
        method = bn.infer.NUTS(warmup=20, draws=draws, max_tree_depth=3)
        options = {"method": method, "engine": "compiled", "seed": 0, "progress": False}
        with warnings.catch_warnings(action="ignore", category=bn.errors.ConvergenceWarning):
            bn.fit(grouped_logistic, args=(x, group, groups, y), **options)

    def model(x, group, y):
        slopes = numpyro.sample("slopes", jax_dist.Normal().expand([x.shape[1]]))
        effects = numpyro.sample("effects", jax_dist.Normal().expand([groups]))
        numpyro.sample("y", jax_dist.Bernoulli(logits=x @ slopes + effects[group]), obs=y)

    kernel = numpyro.infer.NUTS(model, max_tree_depth=3)
    data = tuple(jax.numpy.asarray(part.numpy(force=True)) for part in (x, group, y))
    first = kernel.init(jax.random.split(jax.random.PRNGKey(0), 4), 20, None, data, {})
    transition = jax.jit(lambda state, *data: kernel.sample(state, data, {}))

    def peer(draws):
        state = first
        for _ in range(20 + draws):
            state = transition(state, *data)
        jax.block_until_ready(state)

    (step, compiling), (theirs, _) = (per_step(run, 8, 8 + 320 // size) for run in (ours, peer))
    return step, theirs, compiling


WORK = {
    ("SVI step on a small network", "Pyro"): small_svi,
    ("MAP step on a wide MLP", "plain torch"): partial(training, wide, 1),
    ("Step of five wide MLPs", "plain torch"): partial(training, wide, 5),
    ("MAP step on a CNN", "plain torch"): partial(training, convolutional, 1),
    ("Prediction with a wide MLP", "a loop by hand"): prediction,
    ("NUTS transition", "NumPyro"): leapfrog,
}


def main():
    options = parser(__doc__)
    options.add_argument("--only", default="", help="measure the rows whose name holds this")
    args = options.parse_args()
    if not (torch.cuda.is_available() or args.quick):
        options.error("torch sees no GPU")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    cells, rows = Cells("gpu", args), []
    for (name, peer), measure in WORK.items():
        if args.only in name:
            with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
                ours, theirs, compiling = cells.get(name, measure, 32 if args.quick else 1)
            times = dict(zip(("ours", "theirs"), map(speed.duration, (ours, theirs)), strict=True))
            row = {"work": name, "peer": peer, **times, "times faster": theirs / ours}
            rows.append(row | {"compiling": speed.duration(compiling) if compiling else ""})
    print_table(rows, digits=2)


if __name__ == "__main__":
    main()
