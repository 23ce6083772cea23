"""Speed, as ratios to a peer in the same run. Use a quiet machine.

A step's time is the slope between a short and a long fit, so it leaves out compilation, which is
reported beside it. Cold figures come from a new process, and include importing JAX.
"""

import subprocess
import sys
import time
import warnings
from functools import partial
from itertools import product

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from pyro.infer import MCMC, NUTS, SVI, Predictive, Trace_ELBO
from pyro.infer.autoguide import AutoNormal
from torch import nn

import bayesnets as bn
from inference.cost import waiting
from inference.posteriors import posteriordb
from inference.study import Cells, in_fresh_process, parser, print_table

SHAPES = {"w1": (8, 50), "b1": (50,), "w2": (50, 50), "b2": (50,), "w3": (50,), "b3": ()}
SCALES = {name: shape[0] ** -0.5 if name[0] == "w" else 1.0 for name, shape in SHAPES.items()}
BATCH = 64


def network(w, x, tanh):
    return tanh(tanh(x @ w["w1"] + w["b1"]) @ w["w2"] + w["b2"]) @ w["w3"] + w["b3"]


def model(x, y=None, size=None):
    """The 8-50-50-1 tanh network. Only Pyro needs ``size``, to scale its minibatches."""
    w = {
        name: pyro.sample(name, dist.Normal(0.0, SCALES[name]).expand(shape).to_event(len(shape)))
        for name, shape in SHAPES.items()
    }
    noise = pyro.sample("noise", dist.LogNormal(-1.0, 1.0))
    with pyro.plate("rows", size or len(x), subsample=x if size else None):
        return pyro.sample("y", dist.Normal(network(w, x, torch.tanh), noise), obs=y)


def load(args):
    """Concrete's 927 training and 103 test rows, standardised; or simulated ones."""
    if args.quick:
        table = np.random.default_rng(0).normal(size=(1030, 9))
    else:
        table = np.loadtxt(args.data / "uci" / "concrete.txt")
    table = torch.tensor((table - table.mean(0)) / table.std(0), dtype=torch.float32)
    table = table[np.random.RandomState(1).permutation(len(table))]
    return table[:927, :8], table[:927, 8], table[927:, :8]


def seconds(function, *args, repeats=1):
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        function(*args)
        times.append(time.perf_counter() - start)
    return min(times)


def per_step(run, short, long, repeats=3):
    """Seconds per step, and the first call's extra seconds."""
    first = seconds(run, short)
    base = seconds(run, short, repeats=repeats)
    return (seconds(run, long, repeats=repeats) - base) / (long - short), max(first - base, 0.0)


def fit(model, x, y, method, engine="auto"):
    with warnings.catch_warnings(action="ignore", category=bn.errors.ConvergenceWarning):
        return bn.fit(model, x, y, method=method, engine=engine, seed=0, progress=False)


def our_svi(x, y, steps):
    return fit(model, x, y, bn.infer.SVI(steps=steps, batch_size=BATCH, draws=100))


def pyro_svi(x, y, steps):
    with pyro.get_param_store().scope():
        svi = SVI(model, AutoNormal(model), pyro.optim.Adam({"lr": 0.01}), Trace_ELBO())
        for _ in range(steps):
            rows = torch.randint(len(x), (BATCH,))
            svi.step(x[rows], y[rows], len(x))


def svi_step(x, y, effort):
    ours, compiling = per_step(lambda steps: our_svi(x, y, steps), 512, 512 + 10240 // effort)
    peer, _ = per_step(lambda steps: pyro_svi(x, y, steps), 5, 5 + 200 // effort)
    return ours, peer, compiling


def discard(function, *args):
    function(*args)


def cold(function, *args):
    return in_fresh_process(discard, function, *args)["seconds"]


def cold_svi(x, y, effort):
    return cold(our_svi, x, y, 5000 // effort), cold(pyro_svi, x, y, 5000 // effort), None


def our_leapfrog(x, y, effort):
    """Short and long runs share their warm-up, so they differ by the long one's last draws."""
    times, counts = [], []
    for draws in (2, 2, 2 + 80 // effort):
        start = time.perf_counter()
        posterior = fit(model, x, y, bn.infer.NUTS(chains=1, warmup=20, draws=draws), "compiled")
        times.append(time.perf_counter() - start)
        counts.append(posterior.stats["n_steps"].sum())
    return (times[2] - times[1]) / (counts[2] - counts[1]), times[0] - times[1]


def leapfrog_against_pyro(x, y, effort):
    calls = []

    def counted(x, y):
        calls.append(None)
        return model(x, y)

    kernel = NUTS(counted, max_tree_depth=8 - effort // 4, step_size=1e-3, adapt_step_size=False)
    total = seconds(MCMC(kernel, 3, 0, disable_progbar=True).run, x, y)
    ours, compiling = our_leapfrog(x, y, effort)
    return ours, total / len(calls), compiling


def leapfrog_against_numpyro(x, y, effort):
    import jax
    import numpyro
    import numpyro.distributions as jax_dist

    def jax_model(x, y):
        w = {
            name: numpyro.sample(name, jax_dist.Normal(0, SCALES[name]), sample_shape=shape)
            for name, shape in SHAPES.items()
        }
        noise = numpyro.sample("noise", jax_dist.LogNormal(-1.0, 1.0))
        numpyro.sample("y", jax_dist.Normal(network(w, x, jax.numpy.tanh), noise), obs=y)

    kernel, data = numpyro.infer.NUTS(jax_model, max_tree_depth=8), (x.numpy(), y.numpy())
    state = kernel.init(jax.random.PRNGKey(0), 20, None, data, {})
    transition = jax.jit(lambda state, *data: kernel.sample(state, data, {}))
    for _ in range(22):
        state = jax.block_until_ready(transition(state, *data))
    start, count = time.perf_counter(), 0
    for _ in range(80 // effort):
        state = transition(state, *data)
        count += int(state.num_steps)
    peer = (time.perf_counter() - start) / count
    return our_leapfrog(x, y, effort)[0], peer, None


def prediction(x, y, x_new, engine):
    posterior = our_svi(x, y, 512)
    peer = Predictive(model, dict(posterior.draws))
    ours = partial(posterior.predict, x_new, engine=engine)
    first, later = seconds(ours), seconds(ours, repeats=100)
    return later, seconds(peer, x_new, repeats=5), first - later if engine == "compiled" else None


def mlp():
    torch.manual_seed(0)
    return bn.nn.MLP(8, (50, 50), 1, activation="tanh")


def langevin_step(x, y, effort, name):
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        import posteriors

    net, method = mlp(), {"sgld": bn.infer.SGLD, "sghmc": bn.infer.SGHMC}[name]
    bnn = bn.BNN(net, bn.nn.Gaussian(0.3), bn.nn.NormalPrior(1.0))

    def ours(steps):
        options = {"chains": 1, "steps": 0, "warmup": 256, "draws": 4, "batch_size": BATCH}
        fit(bnn, x, y, method(thin=steps // 4, **options))

    def log_posterior(weights, batch):
        output = torch.func.functional_call(net, weights, (batch[0],))[:, 0]
        prior = -0.5 * sum(weight.square().sum() for weight in weights.values())
        return -0.5 * ((output - batch[1]) / 0.3).square().mean() + prior / len(x), torch.tensor([])

    def peer(steps):
        sampler = getattr(posteriors.sgmcmc, name).build(
            log_posterior, 1e-4, temperature=1 / len(x)
        )
        state = sampler.init(dict(net.named_parameters()))
        for _ in range(steps):
            rows = torch.randint(len(x), (BATCH,))
            state, _ = sampler.update(state, (x[rows], y[rows]))

    step, compiling = per_step(ours, 512, 512 + 10240 // effort)
    return step, per_step(peer, 5, 5 + 400 // effort)[0], compiling


def plain_loop(net, loss, x, y, steps, batch):
    optimiser = torch.optim.Adam(net.parameters(), 0.003, weight_decay=1e-4)
    for _ in range(steps):
        rows = torch.randint(len(x), (batch,))
        optimiser.zero_grad()
        loss(net(x[rows]), y[rows]).backward()
        optimiser.step()


def our_ensemble(x, y, steps):
    method = bn.infer.Ensemble(members=10, steps=steps, batch_size=BATCH)
    fit(bn.BNN(mlp(), bn.nn.Gaussian(0.3)), x, y, method)


def plain_ensemble(x, y, steps):
    for _ in range(10):
        plain_loop(mlp(), nn.MSELoss(), x, y[:, None], steps, BATCH)


def cold_ensemble(x, y, effort):
    steps = 2000 // effort
    return cold(our_ensemble, x, y, steps), cold(plain_ensemble, x, y, steps), None


def cnn_step(effort):
    net = nn.Sequential(
        *(nn.Conv2d(1, 16, 3), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(16, 32, 3), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(800, 10)),
    )
    x, y = torch.randn(1024, 1, 28, 28), torch.randint(10, (1024,))
    bnn, long = bn.BNN(net, bn.nn.Categorical()), 2 + 100 // effort
    ours = per_step(lambda n: fit(bnn, x, y, bn.infer.MAP(steps=n, batch_size=128)), 2, long)
    peer = per_step(lambda n: plain_loop(net, nn.CrossEntropyLoss(), x, y, n, 128), 2, long)
    return ours[0], peer[0], None


def importing(code, effort):
    def run(code):
        command = [sys.executable, "-c", code]
        return seconds(lambda: subprocess.run(command, check=True), repeats=max(1, 3 // effort))

    return run(code), run("import pyro"), None


def compilations_in_two_fits(x, y):
    import jax.monitoring

    events = []
    jax.monitoring.register_event_duration_secs_listener(lambda name, *_, **__: events.append(name))
    counts = []
    for targets in (y, -y):  # other data, and other initial weights
        events.clear()
        fit(bn.BNN(bn.nn.MLP(8, (24,), 1), bn.nn.Gaussian()), x, targets, bn.infer.SVI(steps=600))
        counts.append(sum("backend_compile" in name for name in events))
    return counts


def duration(value):
    return f"{value:.2f} s" if value >= 0.1 else f"{value * 1e3:.3g} ms"


def sampling_rows(cells, args):
    ratios = []
    for model in posteriordb.MODELS[: 1 if args.quick else None]:
        call = model, posteriordb.load(args, model.__name__), 50 if args.quick else 1000
        ours, theirs = cells.get(f"ESS {model.__name__}", waiting.sampling, *call)
        ratios.append(ours[1] / ours[0] / (theirs[1] / theirs[0]))
        texts = [f"{size:,.0f} in {time:.1f} s" for time, size in (ours, theirs)]
        yield {
            "posterior": model.__name__,
            "ours": texts[0],
            "NumPyro": texts[1],
            "ratio": ratios[-1],
        }
    yield {"posterior": "geometric mean", "ratio": np.exp(np.log(ratios).mean())}


def tuning_rows(cells, args):
    methods = "svi", "dropout", "ensemble", "laplace", "swag"
    for case in [("dropout", "classes")] if args.quick else product(methods, ("values", "classes")):
        ours, old = cells.get(f"tuning {' '.join(case)}", waiting.tuned_fits, *case, args.quick)
        row = {"method": case[0], "target": case[1]}
        for name, now, then in zip(("first", "second"), ours, old, strict=True):
            row |= {f"{name} fit": duration(now), f"{name}, over 0.1.0's": now / then}
        yield row


def engine_rows(cells, args):
    for name, steps in (
        [("small MLP", 100)] if args.quick else product(waiting.NETWORKS, (150, 2000))
    ):
        times, chosen = cells.get(f"engines {name} {steps}", waiting.engines, name, steps)
        row = {"network": name, "steps": steps, **{k: duration(times[k]) for k in sorted(times)}}
        yield row | {"auto": chosen, "auto / best": times[chosen] / min(times.values())}


def last_layer_rows(cells, args):
    names = "fit, passes", "fit, time", "predict, passes", "predict, time"
    for method, rows in (
        [("laplace", 64)] if args.quick else product(("laplace", "svi"), (1000, 10_000))
    ):
        found = cells.get(f"last layer {method} {rows}", waiting.last_layer, method, rows)
        yield {"method": method, "rows": rows, **dict(zip(names, found, strict=True))}


def image_rows(cells, args):
    for side, draws in [(48, 10)] if args.quick else [(162, 100), (512, 100), (512, None)]:
        found = cells.get(
            f"image {side} {draws}", in_fresh_process, waiting.large_image, side, draws
        )
        time, count = found["result"]
        yield {
            "side": side,
            "draws": count,
            "time": duration(time),
            "peak GB": found["peak_mb"] / 1e3,
        }


TABLES = {
    "ESS": sampling_rows,
    "tuning": tuning_rows,
    "engines": engine_rows,
    "last layer": last_layer_rows,
    "image": image_rows,
}


def main():
    options = parser(__doc__)
    options.add_argument("--only", default="", help="measure the rows whose name holds this")
    args = options.parse_args()
    cells, (x, y, x_new), effort = Cells("speed", args), load(args), 20 if args.quick else 1
    work = {
        ("SVI step", "Pyro"): (svi_step, x, y, effort),
        ("Cold SVI fit", "Pyro"): (cold_svi, x, y, effort),
        ("NUTS leapfrog", "Pyro"): (leapfrog_against_pyro, x, y, effort),
        ("NUTS leapfrog", "NumPyro"): (leapfrog_against_numpyro, x, y, effort),
        ("Prediction, eager", "Pyro"): (prediction, x, y, x_new, "eager"),
        ("Prediction, compiled", "Pyro"): (prediction, x, y, x_new, "compiled"),
        ("One row, served", "a loop by hand"): (waiting.one_row, x, y),
        ("Cold README fit", "the first release"): (waiting.cold_readme, args.quick),
        ("SGLD step", "posteriors"): (langevin_step, x, y, effort, "sgld"),
        ("SGHMC step", "posteriors"): (langevin_step, x, y, effort, "sghmc"),
        ("Cold ensemble of ten", "plain torch"): (cold_ensemble, x, y, effort),
        ("MAP step on a CNN", "plain torch"): (cnn_step, effort),
        ("Import", "import pyro"): (importing, "import bayesnets", effort),
        ("Import, with BNN and fit", "import pyro"): (
            importing,
            "from bayesnets import BNN, fit",
            effort,
        ),
    }
    rows = []
    for (name, peer), (measure, *inputs) in work.items():
        if args.only in name:
            ours, theirs, compiling = cells.get(f"{name}, {peer}", measure, *inputs)
            row = {"work": name, "peer": peer, "ours": duration(ours), "theirs": duration(theirs)}
            rows.append(
                row
                | {
                    "times faster": f"{theirs / ours:.3g}",
                    "compiling": duration(compiling) if compiling else "",
                }
            )
    if rows:
        print_table(rows)
    if args.only in "compilations":
        first, second = cells.get("compilations", compilations_in_two_fits, x, y)
        print(f"XLA compilations: {first} in the first fit, {second} in the second.\n")
    for name, rows_of in TABLES.items():
        if args.only in name:
            print_table(list(rows_of(cells, args)), digits=2)


if __name__ == "__main__":
    main()
