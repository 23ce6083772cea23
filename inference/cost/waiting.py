"""For speed.py: the whole jobs that a user waits for, each beside its peer."""

import io
import os
import re
import subprocess
import sys
import tarfile
import tempfile
import time
import timeit
import warnings
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from torch import nn

import bayesnets as bn
from inference.posteriors import posteriordb
from inference.study import in_fresh_process

ROOT, FIRST_RELEASE = Path(__file__).parents[2], "b8d3521"


def fit(*args, **options):
    with warnings.catch_warnings(action="ignore", category=bn.errors.ConvergenceWarning):
        return bn.fit(*args, seed=0, progress=False, **options)


def cpu_seconds(function, *args, **options):
    start = time.process_time()
    result = function(*args, **options)
    return time.process_time() - start, result


@torch.no_grad()
def one_row(x, y):
    """Five members' mean and both variances, through to_module and by a loop over networks."""
    nets = [
        nn.Sequential(nn.Linear(8, 50), nn.Tanh(), nn.Linear(50, 50), nn.Tanh(), nn.Linear(50, 1))
        for _ in range(5)
    ]
    model, noise = bn.BNN(nets[0], bn.nn.Gaussian()), torch.ones(5, 1, 1)
    module, row = fit(model, x, y, method=bn.infer.Ensemble(networks=nets)).to_module(), x[:1]

    def by_hand(row):
        means = torch.stack([net(row) for net in nets])
        return means.mean(0), noise.square().mean(0), means.var(0, correction=0)

    times = [
        [timeit.timeit(lambda f=f: f(row), number=50) / 50 for f in (module, by_hand)]
        for _ in range(20)
    ]
    return *np.min(times, 0), None


@contextmanager
def first_release(is_quick):
    """A folder that holds it. A quick run takes today's, since a source archive has no history."""
    if is_quick:
        yield ROOT
        return
    with tempfile.TemporaryDirectory() as old:
        archive = subprocess.check_output(["git", "archive", FIRST_RELEASE], cwd=ROOT)
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(old, filter="data")
        yield Path(old)


def output_of(code, root, *arguments):
    """What a program prints in a new process, with the package that is in this folder."""
    environment = os.environ | {"PYTHONPATH": str(root)}
    command = [sys.executable, "-c", code, *arguments]
    return subprocess.run(
        command, cwd=root, env=environment, check=True, capture_output=True
    ).stdout


def cold_readme(is_quick):
    """The README's example as far as its fit, in a new process, with today's code and the first."""

    def timed(root):
        code = re.search(r"```python\n(.*?bn\.fit.*?\n)", (root / "README.md").read_text(), re.S)[1]
        start = time.perf_counter()
        output_of(code, root)
        return time.perf_counter() - start

    if is_quick:
        return (seconds := timed(ROOT)), seconds, None
    with first_release(is_quick) as old:
        return *np.min([[timed(ROOT), timed(old)] for _ in range(3)], 0), None


TWO_FITS = """
import sys, time, torch
from bayesnets import BNN, fit, nn

method, has_classes = sys.argv[1], sys.argv[2] == "classes"
torch.manual_seed(0)
x = torch.randn(150, 8)
y = (x[:, 0] + x[:, 1]).tanh() + torch.randn(150) / 2
for seed in range(2):
    net = nn.MLP(8, (32, 32), 1 + has_classes, dropout=0.05 * (method == "dropout"))
    model = BNN(net, nn.Categorical() if has_classes else nn.Gaussian())
    start = time.process_time()
    fit(model, x, (y > 0).long() if has_classes else y, method=method, seed=seed, progress=False)
    print(time.process_time() - start)
"""


def tuned_fits(method, target, is_quick):
    """CPU seconds of a process's two fits of a small table, today and in the first release."""
    with first_release(is_quick) as old:
        printed = [output_of(TWO_FITS, root, method, target) for root in (ROOT, old)]
    return [list(map(float, each.split())) for each in printed]


def least_ess(draws):
    """Of sites with the shape (chains, draws, ...)."""
    from arviz import convert_to_dataset, ess

    return min(float(size.min()) for size in ess(convert_to_dataset(draws)).values())


def our_nuts(model, entry):
    data = posteriordb.prepared(entry)
    seconds, posterior = cpu_seconds(fit, model, args=(data,), method="nuts")
    draws = {n: v.unflatten(0, (posterior.chains, -1)).numpy() for n, v in posterior.draws.items()}
    return seconds, least_ess(draws)


def numpyros_nuts(model, entry, length):
    """Its default kernel, with the four chains of 1,000 + 1,000 steps that are the custom."""
    data = posteriordb.prepared(entry)

    def run():
        import jax
        import numpyro

        from inference.cost import numpyro_models

        numpyro.enable_x64()
        arrays = {k: jax.numpy.array(v) if torch.is_tensor(v) else v for k, v in data.items()}
        kernel = numpyro.infer.NUTS(lambda: getattr(numpyro_models, model.__name__)(arrays))
        options = {"num_chains": 4, "chain_method": "sequential", "progress_bar": False}
        mcmc = numpyro.infer.MCMC(kernel, num_warmup=length, num_samples=length, **options)
        mcmc.run(jax.random.PRNGKey(0))
        return {name: np.asarray(value) for name, value in mcmc.get_samples(True).items()}

    seconds, draws = cpu_seconds(run)
    return seconds, least_ess(draws)


def sampling(model, entry, length):
    """Seconds and least bulk ESS, ours and then NumPyro's, each in a new process."""
    calls = (our_nuts, model, entry), (numpyros_nuts, model, entry, length)
    return [in_fresh_process(*call)["result"] for call in calls]


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.layer, self.head = kind(4, 32, batch_first=True), nn.Linear(32, 1)

    def forward(self, x):
        return self.head(self.layer(x)[0][:, -1])


def attention():
    layer = nn.TransformerEncoderLayer(32, 4, 64, dropout=0.0, batch_first=True)
    return nn.Sequential(nn.Linear(4, 32), layer, nn.Flatten(), nn.Linear(24 * 32, 1))


def convolutional():
    layers = nn.Conv2d(1, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 3), nn.ReLU()
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(8 * 8 * 8, 1))


# Each with the shape of a row.
NETWORKS = {
    "small MLP": (lambda: bn.nn.MLP(32, (16, 16), 1), (32,)),
    "wide MLP": (lambda: bn.nn.MLP(32, (1024, 1024), 1), (32,)),
    "GRU": (lambda: Recurrent(nn.GRU), (24, 4)),
    "LSTM": (lambda: Recurrent(nn.LSTM), (24, 4)),
    "attention": (attention, (24, 4)),
    "CNN": (convolutional, (1, 12, 12)),
}


def map_fit(name, steps, engine):
    """The seconds that a whole MAP fit takes, and the engine that ran it."""
    torch.manual_seed(0)
    make, shape = NETWORKS[name]
    model, x, y = bn.BNN(make(), bn.nn.Gaussian()), torch.randn(2048, *shape), torch.randn(2048)
    method = bn.infer.MAP(steps=steps, batch_size=64)
    seconds, posterior = cpu_seconds(fit, model, x, y, method=method, engine=engine)
    return seconds, posterior.engine


def engines(name, steps):
    """Each engine's seconds in a new process, and the engine that "auto" picks."""
    auto, chosen = in_fresh_process(map_fit, name, steps, "auto")["result"]
    other = "eager" if chosen == "compiled" else "compiled"
    return {chosen: auto, other: in_fresh_process(map_fit, name, steps, other)["result"][0]}, chosen


class Counted(nn.Sequential):
    rows = 0

    def forward(self, x):
        Counted.rows += len(x)
        return super().forward(x)


def last_layer(method, rows):
    """Passes through a frozen base, counted in rows and timed, for a fit and for a prediction."""
    torch.manual_seed(0)
    blocks = [part for n in (3, 64, 64) for part in (nn.Conv2d(n, 64, 3, padding=1), nn.ReLU())]
    base = Counted(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten()).requires_grad_(False)
    model = bn.BNN(nn.Sequential(base, nn.Linear(64, 10)), bn.nn.Categorical())
    x, y = torch.randn(rows, 3, 32, 32), torch.randint(10, (rows,))
    one_pass, _ = cpu_seconds(lambda: [base(part) for part in x.split(32)])
    Counted.rows = 0
    fitting, posterior = cpu_seconds(fit, model, x, y, method=method, init="trained")
    fitted, Counted.rows = Counted.rows, 0
    predicting, _ = cpu_seconds(lambda: posterior.predict(x).probs)
    return fitted / rows, fitting / one_pass, Counted.rows / rows, predicting / one_pass


def large_image(side, draws):
    """Seconds for one image's probabilities and both uncertainties, under default Laplace."""
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 16, 3, padding=1), nn.ReLU()
    model = bn.BNN(nn.Sequential(*layers, nn.Conv2d(16, 4, 1)), bn.nn.Categorical(axis=1))
    x, y = torch.randn(16, 3, 32, 32), torch.randint(4, (16, 32, 32))
    posterior = fit(model, x, y, method=bn.infer.Laplace(draws=draws), init="trained")

    def summaries():
        pred = posterior.predict(torch.randn(1, 3, side, side))
        return pred.probs, bn.analysis.decompose(pred)

    return cpu_seconds(summaries)[0], posterior.draws.count
