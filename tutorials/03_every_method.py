# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # 3. One problem, every method
#
# It is 1975, and you have the carbon dioxide measured on Mauna Loa since 1958. **What will it be in
# 2001, and which method would have admitted that it does not know?**
#
# No method computes a network's posterior exactly, and each cuts a different corner. Among the
# training rows they all look alike. Extrapolation shows the differences. The series is that of C.
# D. Keeling and T. P. Whorf, and comes with statsmodels.

# %%
import time
import warnings

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import torch
from statsmodels.datasets import co2

import bayesnets as bn

series = co2.load().data["co2"].resample("MS").mean().dropna()
year = (series.index.year + (series.index.month - 0.5) / 12).to_numpy()
ppm, past = series.to_numpy(), year < 1975

# The network sees the time, and the season as a point on a circle.
trend = (year - year[past].mean()) / year[past].std()
x = np.c_[trend, np.sin(2 * np.pi * year), np.cos(2 * np.pi * year)]
shift, scale = ppm[past].mean(), ppm[past].std()
y = (ppm - shift) / scale

torch.manual_seed(0)
# The dropout layers act only under the method "dropout".
model = bn.BNN(bn.nn.MLP(3, (16, 16), 1, dropout=0.05), bn.nn.Gaussian())

# %% [markdown]
# ## The methods
#
# | Methods | Idea |
# |---|---|
# | `map` | Train one network. |
# | `ensemble` | Train several. |
# | `dropout`, `epinet`, `hypermodel` | Train one with a random input, so that it stands for many. |
# | `laplace`, `svi`, `swag` | Fit a Gaussian over the weights. |
# | `sgld`, `sghmc` | Walk through the posterior, on minibatches. |
# | `mclmc`, `hmc`, `nuts` | Walk through it, reading all rows at each step. |
#
# A name gives a method's defaults, and an instance from `bn.infer` sets its options. We shorten the
# two slowest, and note which methods warn that they have not converged.

# %%
trained = ["map", "ensemble", "dropout", "epinet", "hypermodel", "laplace", "svi", "swag"]
methods = {name: name for name in [*trained, "sgld", "sghmc", "mclmc"]}
methods["hmc"] = bn.infer.HMC(chains=2, draws=100, warmup=150)
methods["nuts"] = bn.infer.NUTS(chains=2, draws=100, warmup=150)

preds, notes = {}, {}
for name, method in methods.items():
    start = time.perf_counter()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", bn.errors.ConvergenceWarning)
        posterior = bn.fit(model, x[past], y[past], method=method, seed=0, progress=False)
    warned = any(warning.category is bn.errors.ConvergenceWarning for warning in caught)
    notes[name] = {"seconds": round(time.perf_counter() - start), "warned": warned}
    preds[name] = posterior.predict(x).rescaled(shift, scale)

# %%
july = series.index.month == 7  # one month a year, so that the seasons do not hide the bands
fig, axes = plt.subplots(4, 4, figsize=(11, 9), sharey=True, layout="constrained")
for ax, (name, pred) in zip(axes.flat, preds.items(), strict=False):
    ax.fill_between(
        year[july], *pred[july].interval(0.9), alpha=0.35, linewidth=0, label="90% interval"
    )
    ax.plot(year[july], pred.mean[july], label="predicted mean")
    ax.plot(year[july], ppm[july], "k.", markersize=3, label="measured")
    ax.axvline(1975, color="0.5", linestyle=":", label="end of the training rows")
    ax.set(title=name, ylim=(305, 390))
for ax in axes.flat[len(preds) :]:
    ax.axis("off")
axes.flat[-1].legend(*axes.flat[0].get_legend_handles_labels(), loc="center")
fig.supylabel("CO₂ in July (ppm)")
plt.show()

# %% [markdown]
# Left of the dotted line, every method follows the data. Right of it, the rise speeds up, and most
# forecasts fall short. What differs is whether the band admits that it might. `map` has no
# epistemic uncertainty, so its band stays as thin as the noise, and the ensemble's is hardly wider.
# Those of Laplace and the full-batch samplers open year by year, as do those of SGHMC, dropout and
# the epinet.
#
# ## Score them
#
# `evaluate` takes any number of predictives. `coverage` should be near the 90% that we asked for,
# but a band can buy coverage by being uselessly wide. Two scores reward being both honest and
# sharp, and lower is better. `crps` is like the mean absolute error, for a whole distribution.
# `nll` is the negative log density of what happened, and is much the harsher on false confidence.

# %%
scores = bn.analysis.evaluate({name: pred[~past] for name, pred in preds.items()}, ppm[~past])
table = scores[["coverage", "width", "crps", "nll"]].join(pd.DataFrame(notes).T)
print(table.sort_values("nll").round(2))

# %% [markdown]
# By `nll`, the single network is far behind every method whose band opens wide. Do not read much
# into the order near the top. This is one series and one seed, and a method whose mean happens to
# bend the right way scores well by luck. The manual's page on methods measures how near each one
# comes to the exact posterior.
#
# ## Does it know that it is extrapolating?
#
# In 1975 you could not have computed that table. But you could have looked at the epistemic
# uncertainty, which needs no targets.

# %%
fig, ax = plt.subplots()
doubt = {}
for name in ("mclmc", "laplace", "ensemble", "dropout"):
    doubt[name] = bn.analysis.decompose(preds[name]).epistemic.to_numpy() ** 0.5
    ax.semilogy(year, pd.Series(doubt[name]).rolling(12, center=True).mean(), label=name)
ax.axvline(1975, color="0.5", linestyle=":")
ax.set(xlabel="Year", ylabel="Epistemic standard deviation (ppm)")
ax.legend()
plt.show()

# %% [markdown]
# All four know that something is different. The ensemble's doubt has the right shape but is far too
# small, while Laplace closely follows MCLMC. Dropout's is the largest among the training rows,
# since it comes from the dropout rate more than from a lack of data.
#
# ## Check it
#
# Given rows that a fit has not seen, `check` says whether its intervals hold. This is NUTS's.

# %%
print(posterior.check(x[~past], y[~past]))

# %% [markdown]
# ## What can go wrong
#
# - **The posterior is only as good as the model.** This network knows nothing of emissions. Its
#   band holds the continuations that its prior finds natural, and even an exact sampler covers too
#   little if the world does something else.
# - **A warning means it, but silence proves little.** Chains that disagree have missed part of the
#   posterior, so run them for longer. But SGLD's band is far narrower than NUTS's here, and nothing
#   warned.
# - **Agreement is not knowledge.** A small ensemble's members often find nearly the same function.
#   `Ensemble(prior_scale=...)` keeps them apart where there are no data, and a hypermodel's band
#   also needs a stated `prior_scale` to open wide.
# - **Choosing a method on the test rows** makes its score optimistic, like any other tuning.

# %% tags=["check"]
# The claims above, checked.
for pred in preds.values():
    assert bn.analysis.rmse(pred[past], ppm[past]) < 0.3 * scale
assert np.mean([pred.mean[-1] < ppm[-1] for pred in preds.values()]) > 0.5
assert scores.width["ensemble"] < 3 * scores.width["map"]
assert scores.width["sgld"] < 0.75 * scores.width["nuts"]
assert not notes["sgld"]["warned"]
for name in ("laplace", "mclmc", "hmc", "nuts", "sghmc", "dropout", "epinet"):
    assert preds[name].std[-1] > 5 * preds[name].std[past].mean()
    assert scores.nll["map"] > 5 * scores.nll[name]
assert all(spread[-1] > 5 * spread[past].mean() for spread in doubt.values())
assert 0.5 < doubt["laplace"][-1] / doubt["mclmc"][-1] < 2
assert doubt["ensemble"][-1] < doubt["mclmc"][-1] / 3
assert max(doubt, key=lambda name: doubt[name][past].mean()) == "dropout"
