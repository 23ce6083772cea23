"""The errors and warnings that a program may want to catch. Bad input is a plain ValueError."""

import contextlib
import inspect
import os
import traceback
import warnings

__all__ = [
    "CompilationError",
    "ConvergenceWarning",
    "DivergenceError",
    "EagerFallbackWarning",
    "TooFewRowsWarning",
]

_PACKAGE = os.path.dirname(__file__) + os.sep


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn at the line where the user's code entered the library."""
    files = [frame.f_code.co_filename for frame, _ in traceback.walk_stack(inspect.currentframe())]
    depth = max(place for place, file in enumerate(files, 1) if file.startswith(_PACKAGE))
    is_wrapped = files[depth : depth + 1] == [contextlib.__file__]
    warnings.warn(message, category, stacklevel=depth + 1 + is_wrapped)


class CompilationError(RuntimeError):
    """The model cannot run on the compiled engine.

    Examples
    --------
    >>> import pyro, pyro.distributions as dist, bayesnets as bn
    >>> def model(x, y=None):
    ...     mean = pyro.sample("mean", dist.Normal(0.0, 1.0))
    ...     pyro.sample("y", dist.Normal(mean if mean > 0 else -mean, 1.0), obs=y)
    >>> bn.fit(model, [0.0], [1.0], method="map", engine="compiled")
    Traceback (most recent call last):
    bayesnets.errors.CompilationError: Cannot compile: the model calls bool(), ...
    """


class DivergenceError(RuntimeError):
    """A fit left the finite numbers, so it has no draws to give.

    Examples
    --------
    >>> import bayesnets as bn
    >>> model = bn.BNN(bn.nn.MLP(1, (4,), 1), bn.nn.Poisson())
    >>> bn.fit(model, [0.0, 1.0], [1, 5], method=bn.infer.MAP(steps=50, lr=1e6))
    Traceback (most recent call last):
    bayesnets.errors.DivergenceError: The map fit diverged: ...
    """


class ConvergenceWarning(UserWarning):
    """A fit finished, but its draws may not describe the posterior.

    Examples
    --------
    >>> import warnings, bayesnets as bn
    >>> model = bn.BNN(bn.nn.MLP(1, (), 1), bn.nn.Gaussian())
    >>> x, prices = [[0.1 * n] for n in range(10)], [250_000.0 + 1000 * n for n in range(10)]
    >>> with warnings.catch_warnings(action="error", category=ConvergenceWarning):
    ...     bn.fit(model, x, prices, method=bn.infer.MAP(steps=50))
    Traceback (most recent call last):
    bayesnets.errors.ConvergenceWarning: This fit does not explain its own training rows: ...
    """


class EagerFallbackWarning(UserWarning):
    """The model cannot be compiled, so it runs on the slower eager engine.

    Examples
    --------
    >>> import warnings, pyro, pyro.distributions as dist, bayesnets as bn
    >>> def model(x, y=None):
    ...     mean = pyro.sample("mean", dist.Normal(0.0, 1.0))
    ...     pyro.sample("y", dist.Normal(mean if mean > 0 else -mean, 1.0), obs=y)
    >>> with warnings.catch_warnings(action="ignore", category=EagerFallbackWarning):
    ...     bn.fit(model, [0.0], [1.0], method=bn.infer.MAP(steps=500)).engine
    'eager'
    """


class TooFewRowsWarning(UserWarning):
    """Too few rows back a guarantee, so the answer is the one that rules nothing out.

    Examples
    --------
    >>> import warnings, bayesnets as bn
    >>> pred = bn.Predictive.from_gaussian([0.0, 0.0], 1.0)
    >>> with warnings.catch_warnings(action="ignore", category=TooFewRowsWarning):
    ...     bn.analysis.SplitConformal(level=0.9).fit(pred, [1.0, 2.0]).predict(pred[0])
    (array([-inf]), array([inf]))
    """
