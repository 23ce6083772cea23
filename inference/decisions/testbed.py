"""The Neural Testbed (Osband et al., 2022): marginal and joint predictions against a known truth.

Labels come from a random ReLU network whose logits are divided by a temperature. An agent's score
is its KL divergence from that truth on new rows: one at a time (marginal), and ten at a time, drawn
from two inputs (joint, dyadic). Compute is the floating-point operations of training's matrix
products, counted as they run, and CPU seconds. All data are simulated.
"""

import math
import time
import warnings
from dataclasses import replace
from itertools import groupby, product
from typing import NamedTuple

import matplotlib.pyplot as plt
import numpy as np
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import bayesnets as bn
from inference.study import Cells, output_path, parser, print_table

PLAIN, EPINET, LARGE = "plain net", "epinet", "100 members with priors"
BATCHES, JOINT_ROWS, DRAWS = 1000, 10, 1000
LR = 2e-3  # decays to zero along a cosine, so that its mean is the testbed's constant 0.001
# The standard deviation of the epinet's sum of z_i p_i(x), before the testbed's 0.3 / temperature.
# The protocol leaves it open. It was chosen on seeds 100 and 101, which are not reported.
PRIOR_NETS = 0.8


class Cell(NamedTuple):
    inputs: int
    ratio: int  # training rows per input
    temperature: float
    seed: int

    @property
    def rows(self):
        return self.inputs * self.ratio

    def __str__(self):
        return f"d={self.inputs} T={self.rows} rho={self.temperature} seed={self.seed}"


def random_network(inputs, rng, dropout=0.0):
    """The testbed's family of networks: truths are drawn from it, and agents start in it."""
    net = bn.nn.MLP(inputs, (50, 50), 2, activation="relu", dropout=dropout)
    generator = torch.Generator().manual_seed(int(rng.integers(2**31)))
    for number, layer in enumerate([*net.hidden, net.output]):
        scale = layer.in_features**-0.5
        torch.nn.init.trunc_normal_(layer.weight, 0, scale, -2 * scale, 2 * scale, generator)
        torch.nn.init.normal_(layer.bias, 0, scale * (number == 0), generator)
    return net


def log_probs(logits):
    """Log-probabilities of both classes, side by side: from (..., rows, 2) to (..., 2 * rows)."""
    margin = logits[..., 1] - logits[..., 0]
    second = F.logsigmoid(margin)
    return torch.cat([second - margin, second], -1)


class World:
    """A truth, its training rows, and test batches as (input, label) columns of `log_probs`."""

    @torch.no_grad()
    def __init__(self, cell, batches):
        rng = np.random.default_rng([*cell[:2], round(100 * cell.temperature), cell.seed])
        truth = random_network(cell.inputs, rng)
        x = torch.from_numpy(rng.standard_normal((cell.rows + 2 * batches, cell.inputs), "float32"))
        logits = truth(x) / cell.temperature
        chance = logits.softmax(-1)[:, 1].numpy()
        self.x, self.test = x[: cell.rows], x[cell.rows :]
        self.y = (rng.random(cell.rows) < chance[: cell.rows]).astype(int)

        rows = 2 * np.arange(batches)[:, None] + rng.integers(2, size=(batches, JOINT_ROWS))
        labels = rng.random(rows.shape) < chance[cell.rows :][rows]
        self.columns = torch.from_numpy(rows + labels * len(self.test))
        self.true_log_probs = log_probs(logits[cell.rows :])

    def kl(self, logits):
        """The marginal and the joint KL of an agent's logits, shape (draws, test rows, 2)."""
        by_column = log_probs(logits).T.contiguous()
        scores = {}
        for name, columns in {"marginal": self.columns[:, :1], "joint": self.columns}.items():
            totals = F.embedding_bag(columns, by_column, mode="sum")  # (batches, draws)
            agent = totals.logsumexp(1) - math.log(len(logits))
            scores[name] = float((self.true_log_probs[columns].sum(1) - agent).mean())
        return scores


def prior_scale(penalty, cell):
    """The Normal prior that adds `penalty` times the squared weights to the mean cross-entropy."""
    return (2 * penalty * cell.rows) ** -0.5


def agents(cell, steps=1000):
    """Each agent's method, and the scale of the prior on its weights."""
    infer, root = bn.infer, math.sqrt(cell.temperature)
    usual = prior_scale(root / cell.ratio, cell)
    for_epinet = prior_scale(0.2 * cell.ratio**-0.7, cell)
    adam = {"steps": steps, "batch_size": 100, "lr": LR}
    sampler = {"steps": steps, "batch_size": 100, "warmup": steps, "thin": max(1, steps // 50)}
    hypermodel = {"index_size": 6, "prior_scale": 1 / root, "weight_scale": usual}
    epinet = {"hidden": (15, 15), "weight_scale": for_epinet}
    epinet["prior_scale"] = PRIOR_NETS * 0.3 / cell.temperature
    return {
        PLAIN: (infer.MAP(**adam), usual),
        "dropout": (infer.Dropout(draws=DRAWS, **adam), usual),
        "SVI": (infer.SVI(draws=DRAWS, **adam), usual),
        "SGHMC": (infer.SGHMC(chains=1, draws=100, **sampler), usual),
        "10 members": (infer.Ensemble(members=10, **adam), usual),
        "10 members with priors": (infer.Ensemble(members=10, prior_scale=3 / root, **adam), usual),
        "hypermodel": (
            infer.Hypermodel(draws=DRAWS, **hypermodel, **adam | {"steps": 2 * steps}),
            usual,
        ),
        EPINET: (infer.Epinet(draws=DRAWS, **epinet, **adam), for_epinet),
        LARGE: (infer.Ensemble(members=100, prior_scale=3 / root, **adam), usual),
    }


def train(cell, world, method, scale, engine):
    dropout = 0.1 * (method.name == "dropout")
    net = random_network(cell.inputs, np.random.default_rng([cell.seed, 1]), dropout)
    model = bn.BNN(net, bn.nn.Categorical(), bn.nn.NormalPrior(scale))
    with warnings.catch_warnings():  # the testbed fixes the number of steps
        warnings.simplefilter("ignore", bn.errors.ConvergenceWarning)
        return bn.fit(
            model, world.x, world.y, method=method, seed=cell.seed, engine=engine, progress=False
        )


def score(cell, method, scale, batches, engine):
    world = World(cell, batches)
    start = time.process_time()
    posterior = train(cell, world, method, scale, engine)
    seconds = time.process_time() - start
    logits = posterior.predict(world.test).parameters["logits"].to_numpy()
    return world.kl(torch.from_numpy(logits)) | {"seconds": seconds}


class ProductCounter(TorchDispatchMode):
    """Counts the multiplications and additions of matrix products, forward and backward."""

    operations = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if func.overloadpacket.__name__ in ("mm", "addmm", "bmm", "baddbmm", "mv", "addmv"):
            self.operations += 2 * result.numel() * args[-2].shape[-1]
        return result


def operations_per_step(cell, name):
    """What one more step costs one member or chain."""
    method, scale = agents(cell)[name]
    least = {"members": 1, "chains": 1, "warmup": 1, "thin": 1, "draws": 2}
    method = replace(method, **{key: n for key, n in least.items() if hasattr(method, key)})
    world, counts = World(cell, 1), []
    for steps in (1, 2):
        with ProductCounter() as counter:
            train(cell, world, replace(method, steps=steps), scale, "eager")
        counts.append(counter.operations)
    return counts[1] - counts[0]


def total_steps(method):
    if method.name == "sghmc":
        return method.chains * (method.steps + method.warmup + method.thin * method.draws)
    return getattr(method, "members", 1) * method.steps


def summary(results, name, baseline, cells):
    """Means over cells, and ratios of means. Errors come from the seeds within each setting."""
    row = {"agent": name}
    for kind in ("marginal", "joint"):
        ours, theirs = (
            np.array(
                [[results[who][c][kind] for c in seeds] for _, seeds in groupby(cells, setting)]
            )
            for who in (name, baseline)
        )
        ratio = ours.mean() / theirs.mean()
        row[f"{kind} KL"] = with_error(ours.mean(), ours, 3)
        row[f"{kind} ratio"] = with_error(ratio, (ours - ratio * theirs) / theirs.mean(), 3)
    row["GFLOP"] = f"{mean_of(results, name, 'operations', cells) / 1e9:.3g}"
    row["CPU seconds"] = f"{np.median([results[name][c]['seconds'] for c in cells]):.2f}"
    return row


def setting(cell):
    return cell[:-1]


def with_error(value, terms, digits):
    """`terms` has shape (settings, seeds), and `value` varies as their mean does."""
    text = f"{value:.{digits}f}"
    if terms.shape[1] == 1 or not terms.any():
        return text
    return f"{text} ± {math.sqrt(terms.var(1, ddof=1).mean() / terms.size):.{digits}f}"


def mean_of(results, name, kind, cells):
    return np.mean([results[name][cell][kind] for cell in cells])


def plot(results, path):
    """Each agent against the plain net, on the cells that the agent ran."""
    figure, axes = plt.subplots(1, 2, figsize=(9, 3.6), sharey=True, layout="constrained")
    for (name, cells), marker in zip(results.items(), "ov^<>Ds*P", strict=False):
        cost, *scores = (
            mean_of(results, name, kind, cells) / mean_of(results, PLAIN, kind, cells)
            for kind in ("operations", "marginal", "joint")
        )
        label = name if len(cells) == len(results[PLAIN]) else f"{name} ({len(cells)} cells)"
        for ax, value in zip(axes, scores, strict=True):
            ax.plot(cost, value, marker, markersize=13 if marker == "*" else 7, label=label)
    for ax, title in zip(axes, ("Marginal: one row", "Joint: ten rows, dyadic"), strict=True):
        ax.axhline(1, color="0.8", zorder=0)
        ax.set(title=title, xscale="log", xlabel="Training operations / plain net's")
    axes[0].set(ylabel="KL / plain net's (lower is better)", ylim=(0, 1.05 * axes[0].get_ylim()[1]))
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside right center", frameon=False)
    figure.savefig(path, dpi=100)


def main():
    options = parser(__doc__)
    options.add_argument("--seeds", type=int, default=2, help="truths for each setting")
    options.add_argument("--epinet", action="store_true", help="run it and the plain net alone")
    args = options.parse_args()
    sweep = (2, 10, 100), (1, 10, 100), (0.01, 0.1, 0.5), range(args.seeds)
    cells = [Cell(2, 10, 0.1, 0)] if args.quick else [Cell(*values) for values in product(*sweep)]
    steps, batches, engine = (10, 200, "eager") if args.quick else (1000, BATCHES, "compiled")
    # A Latin square: each pair of input size, ratio and temperature occurs once.
    places = {cell: sum(map(tuple.index, sweep[:3], cell)) for cell in cells}
    nine = [c for c in cells if c.seed == 0 and places[c] % 3 == 0]
    nine = [] if args.quick or args.epinet else nine

    stored, results = Cells("testbed", args), {}
    for name in (PLAIN, EPINET) if args.epinet else agents(cells[0]):
        for cell in nine if name == LARGE else cells:
            method, scale = agents(cell, steps)[name]
            shape = f"operations per step, {name}, d={cell.inputs} batch={min(cell.rows, 100)}"
            cost = total_steps(method) * stored.get(shape, operations_per_step, cell, name)
            found = stored.get(f"{name}, {cell}", score, cell, method, scale, batches, engine)
            results.setdefault(name, {})[cell] = found | {"operations": cost}

    print(f"All {len(cells)} cells; ratios are to the plain net.\n")
    print_table([summary(results, name, PLAIN, cells) for name in results if name != LARGE])
    if nine:
        print("Nine cells; ratios are to the large ensemble.\n")
        print_table([summary(results, name, LARGE, nine) for name in (PLAIN, EPINET, LARGE)])
    plot(results, output_path("testbed", ".png", args))


if __name__ == "__main__":
    main()
