"""Whether every fit at its defaults is right, or else says that it is not.

A cell is one method on one problem. It is loud if the fit raises a ConvergenceWarning, or stops
with an error.

The reference posteriors are the eight of posteriordb.py, which describes their files. The funnels
are a horseshoe, whose reference comes from Gibbs sampling, and eight schools centred. The further
posteriors are those of further_models.py. A posterior is right when every mean is within 0.3
reference standard deviations, and every standard deviation within 30%.

On the tables of small_tables.py, the network has two hidden layers of 32. A regression is right if
its held-out log-likelihood is at most 0.5 below a Gaussian process's, and its 90% intervals cover
at least 75%. A classifier is right if its log-loss is at most 10% above logistic regression's.

--control fits no network. It holds logistic regression to that rule against itself, with the rows
in three other orders, which give it other folds.
"""

import time
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import chain, product
from typing import NamedTuple

import numpy as np
import pyro
import pyro.distributions as dist
import torch

import bayesnets as bn
from inference.posteriors import further_models, posteriordb, small_tables
from inference.posteriors.small_tables import from_r
from inference.study import Cells, estimate, parser, print_table

# "map" claims no spread, and the others need a network's layers or a table's rows.
SAMPLERS = ["auto", "nuts", "hmc", "mclmc", "sghmc", "sgld"]
POSTERIOR_METHODS = [*SAMPLERS, "svi", "laplace", "ivon", "ensemble"]
TUNED = ["svi", "dropout", "ensemble", "laplace", "swag", "ivon", "epinet"]
NETWORK_METHODS = [*TUNED, *SAMPLERS, "hypermodel"]
VERDICTS = {
    (True, False): "right and quiet",
    (False, True): "wrong and loud",
    (False, False): "wrong and silent",
    (True, True): "right but loud",
}


class Case(NamedTuple):
    """A problem. ``fit(method, seed)`` gives a posterior, and ``judge`` says if that is right.

    ``judge`` returns a dict that holds ``"right"``, and any figures to keep beside it.
    """

    name: str
    methods: list[str]
    fit: Callable[[str, int], bn.Posterior]
    judge: Callable[[bn.Posterior], dict]
    dtype: torch.dtype = torch.float32


def reference_case(model, entry, methods=POSTERIOR_METHODS) -> Case:
    data = {
        key: torch.tensor(value, dtype=torch.float64) if isinstance(value, list) else value
        for key, value in entry["data"].items()
    }

    def fit(method, seed):
        return bn.fit(model, args=(data,), method=method, seed=seed, progress=False)

    def judge(posterior):
        mean, sd = posteriordb.errors(model, data, dict(posterior.draws), entry)
        return {"right": bool(mean <= 0.3 and sd <= 0.3), "worst mean": mean, "worst sd": sd}

    return Case(model.__name__, methods, fit, judge, torch.float64)


def reference_posteriors(args) -> Iterator[Case]:
    if args.quick:
        entry = posteriordb.load(args, "kidscore_momiq")
        yield reference_case(posteriordb.kidscore_momiq, entry, ["svi", "ensemble"])
        return
    for model in posteriordb.MODELS:
        yield reference_case(model, posteriordb.load(args, model.__name__))


def horseshoe(data):
    tau = pyro.sample("tau", dist.HalfCauchy(1.0))
    local = pyro.sample("local", dist.HalfCauchy(1.0).expand([data["X"].shape[1]]).to_event(1))
    beta = pyro.sample("beta", dist.Normal(0.0, tau * local).to_event(1))
    posteriordb.observe("y", dist.Normal(data["X"] @ beta, 1.0), data["y"])


def horseshoe_by_gibbs(rows=60, columns=20, sweeps=40_000):
    """A sparse regression, and its moments by the sampler of Makalic and Schmidt (2016)."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, columns))
    y = x[:, :3] @ [2.0, -1.0, 0.5] + rng.normal(size=rows)
    local, tau, draws = np.ones(columns), 1.0, []  # both are squares here
    for _ in range(sweeps):
        root = np.linalg.cholesky(x.T @ x + np.diag(1 / (tau * local)))
        beta = np.linalg.solve(root.T, np.linalg.solve(root, x.T @ y) + rng.normal(size=columns))
        rates = rng.exponential(size=columns) / (1 + 1 / local), rng.exponential() / (1 + 1 / tau)
        local = (rates[0] + beta**2 / (2 * tau)) / rng.exponential(size=columns)
        tau = (rates[1] + (beta**2 / local).sum() / 2) / rng.gamma((columns + 1) / 2)
        draws.append(beta)
    moments = {f"beta[{n}]": [b.mean(), b.std()] for n, b in enumerate(np.array(draws[1000:]).T, 1)}
    return {"data": {"X": x.tolist(), "y": y.tolist()}, "reference_mean_sd": moments}


def eight_schools_centred(data):
    mu = pyro.sample("mu", dist.Normal(0.0, 5.0))
    tau = pyro.sample("tau", dist.HalfCauchy(5.0))
    theta = pyro.sample("theta", dist.Normal(mu, tau).expand([data["J"]]).to_event(1))
    posteriordb.observe("y", dist.Normal(theta, data["sigma"]), data["y"])


def funnels(args) -> Iterator[Case]:
    if not args.quick:
        yield reference_case(horseshoe, horseshoe_by_gibbs())
        entry = posteriordb.load(args, "eight_schools_noncentered")  # the same posterior
        yield reference_case(eight_schools_centred, entry)


def further_posteriors(args) -> Iterator[Case]:
    references = Cells("further_references", args)
    for model, arrays in () if args.quick else further_models.simulated():
        data = {name: array.astype(float).tolist() for name, array in arrays.items()}
        moments = references.get(model.__name__, further_models.reference, model, data)
        yield reference_case(model, {"data": data, "reference_mean_sd": moments})


def table_case(table, likelihood, outputs, methods) -> Case:
    yardstick = cache(table.yardstick)

    def fit(method, seed):
        torch.manual_seed(seed)
        net = bn.nn.MLP(table.x.shape[1], (32, 32), outputs, dropout=0.05 * (method == "dropout"))
        model = bn.BNN(net, likelihood())
        return bn.fit(model, table.x, table.y, method=method, seed=seed, progress=False)

    def judge(posterior):
        pred, far = posterior.predict(table.x_test), posterior.predict(4 * table.x_test)
        score = float(pred.log_prob(table.y_test).mean())
        if table.classes:
            ratio = score / yardstick()
            return {"right": bool(ratio <= 1.1), "ratio": ratio}
        gap = score - yardstick()
        lower, upper = pred.interval(0.9)
        coverage = np.mean((lower <= table.y_test) & (table.y_test <= upper))
        growth = np.median(far.draw_means.std(0)) / np.median(pred.draw_means.std(0))
        figures = {"gap": gap, "coverage": coverage, "growth": growth}
        return {"right": bool(gap >= -0.5 and coverage >= 0.75)} | figures

    return Case(f"{table.name}, {likelihood.__name__}", methods, fit, judge)


def cases_of(tables, args) -> Iterator[Case]:
    methods = ["laplace"] if args.quick else NETWORK_METHODS
    for table in tables(args):
        if table.classes:
            yield table_case(table, bn.nn.Categorical, table.classes, methods)
        else:
            yield table_case(table, bn.nn.Gaussian, 1, methods)
            yield table_case(table, bn.nn.HeteroscedasticGaussian, 2, methods)


regressions = partial(from_r, has_classes=False)
TABLES = {
    "tables for choosing": small_tables.for_choosing,
    "tables for reporting": small_tables.for_reporting,
    "classes for choosing": partial(from_r, small_tables.CLASSES_FOR_CHOOSING),
    "classes for reporting": partial(from_r, small_tables.CLASSES_FOR_REPORTING),
    "classes by lot": partial(from_r, small_tables.CLASSES_BY_LOT),
    "classes by second lot": partial(from_r, small_tables.CLASSES_BY_SECOND_LOT),
    "regressions for choosing": partial(regressions, small_tables.REGRESSIONS_FOR_CHOOSING),
    "regressions by lot": partial(regressions, small_tables.REGRESSIONS_BY_LOT),
    "regressions by second lot": partial(regressions, small_tables.REGRESSIONS_BY_SECOND_LOT),
}
# Each takes the command line's options, and yields cases.
GROUPS = {"reference posteriors": reference_posteriors, "funnels": funnels}
GROUPS |= {"further posteriors": further_posteriors}
GROUPS |= {name: partial(cases_of, tables) for name, tables in TABLES.items()}


def run(case: Case, method: str, seed: int) -> dict:
    """Fit one cell, and judge it."""
    torch.set_default_dtype(case.dtype)
    start = time.process_time()
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        try:
            posterior = case.fit(method, seed)
        except (bn.errors.DivergenceError, ValueError) as error:
            return {"right": False, "said": [f"{type(error).__name__}: {error}"]}
    said = [str(w.message) for w in heard if w.category is bn.errors.ConvergenceWarning]
    return {"said": said, "cpu": time.process_time() - start} | case.judge(posterior)


def summary(method: str, found: list[dict]) -> dict:
    """A method's verdicts, and its figures on any tables."""
    counts = Counter(VERDICTS[each["right"], bool(each["said"])] for each in found)
    row = {"method": method} | {name: counts[name] for name in VERDICTS.values()}
    gaps, coverages, growths, ratios = (
        [each[key] for each in found if key in each]
        for key in ("gap", "coverage", "growth", "ratio")
    )
    if gaps:
        row |= {"log-likelihood over the GP's": estimate(gaps, 2), "worst": f"{min(gaps):.2f}"}
        row |= {
            "coverage": np.mean(coverages),
            "spread, far over near": f"{np.nanmedian(growths):.1f}",
        }
    if ratios:
        row["log-loss ratio"] = f"{np.exp(np.log(ratios).mean()):.2f}"
    return row


def control(cells: Cells, args) -> None:
    """Count how often the classifiers' yardstick falls short of itself."""

    def ratios(table):
        orders = (np.random.default_rng(seed).permutation(len(table.y)) for seed in range(3))
        found = [table._replace(x=table.x[order], y=table.y[order]).yardstick() for order in orders]
        return np.array(found) / table.yardstick()

    tables = chain(*(each(args) for name, each in TABLES.items() if "choosing" not in name))
    found = {t.name: cells.get(f"{t.name}, control", ratios, t) for t in tables if t.classes}
    wrong = [f"{name}, {r:.2f}" for name, each in found.items() for r in each if r > 1.1]
    print(f"Wrong in {len(wrong)} of {3 * len(found)}: {'; '.join(wrong) or 'none'}.")


def main():
    options = parser(__doc__)
    options.add_argument("--groups", nargs="+", choices=GROUPS, default=list(GROUPS))
    options.add_argument("--methods", nargs="+", default=NETWORK_METHODS)
    options.add_argument("--seeds", type=int, nargs="+", default=[0])
    options.add_argument("--control", action="store_true")
    args = options.parse_args()
    cells = Cells("right_or_loud", args)
    if args.control:
        control(cells, args)
        return
    for group in args.groups:
        by_method, silent = defaultdict(list), []
        for case in GROUPS[group](args):
            for method, seed in product(case.methods, args.seeds):
                if method in args.methods:
                    name = f"{case.name}, {method}, {seed}"
                    by_method[method].append(found := cells.get(name, run, case, method, seed))
                    silent += [] if found["right"] or found["said"] else [name]
        if by_method:
            print(f"{group.capitalize()}. Wrong and silent: {'; '.join(silent) or 'none'}.\n")
            print_table([summary(*each) for each in by_method.items()])


if __name__ == "__main__":
    main()
