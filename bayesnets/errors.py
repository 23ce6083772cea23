"""The errors and warnings that a program may want to catch. Bad input is a plain ValueError."""


class CompilationError(RuntimeError):
    """The model cannot run on the compiled engine."""


class DivergenceError(RuntimeError):
    """A fit left the finite numbers, so it has no draws to give."""


class ConvergenceWarning(UserWarning):
    """A fit finished, but its draws may not describe the posterior."""


class EagerFallbackWarning(UserWarning):
    """The model cannot be compiled, so it runs on the slower eager engine."""


class TooFewRowsWarning(UserWarning):
    """Too few rows back a guarantee, so the answer is the one that rules nothing out."""
