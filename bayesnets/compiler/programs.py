"""Compile tapes with XLA, and keep the programs for later data of the same shapes."""

import threading
from collections.abc import Callable, Hashable, Sequence
from functools import cache
from typing import Any

import jax
import torch
from jax import Array
from torch import Tensor

from bayesnets.compiler.devices import running_on, to_jax, to_torch
from bayesnets.compiler.lowering import lower
from bayesnets.compiler.tracing import Tape, trace

_PROGRAMS: dict[Hashable, Any] = {}
_PROGRAMS_LOCK = threading.Lock()
_MOST_PROGRAMS = 64
# Otherwise XLA picks kernels by timing them, and adds in any order, so a seed would not repeat.
_GPU_OPTIONS = {"xla_gpu_deterministic_ops": True}
LONG_TAPE = 1000  # calls; beyond, compiling takes more of a fit's time than running does


def compiled(
    function: Callable, inputs: Sequence[Tensor], use: Hashable, build: Callable[[Tape], Any]
) -> tuple[Any, list[Array]]:
    """Trace a function, and return the program for this use of it, and the program's constants.

    A tape's signature holds shapes but no data, so other data find the program in the cache.
    """
    tape = trace(function, inputs)
    return cached(tape, use, build), list(map(to_jax, tape.constants))


def run_once(tape: Tape, inputs: Sequence[Tensor]) -> list[Tensor]:
    """Return the outputs of a tape that has no constants, whether or not they mean anything."""
    device = next((x.device for x in inputs if not x.is_cpu), torch.device("cpu"))
    with running_on(device):
        program = cached(tape, "once", lambda tape: jitted(lower(tape), quickly=True))
        return list(map(to_torch, program([], [to_jax(x.to(device)) for x in inputs])[0]))


def jitted(function: Callable, quickly: bool) -> Callable:
    """Return ``jax.jit(function)``. ``quickly`` suits programs of many small operations."""
    is_cpu = jax.default_device.value.platform == "cpu"
    return jax.jit(function, compiler_options=_cpu_options(quickly) if is_cpu else _GPU_OPTIONS)


@cache
def _cpu_options(quickly: bool) -> dict[str, Any] | None:
    """Return XLA's options for a short wait, unless this release lacks one."""
    # Higher levels unroll a small network's loops, which takes seconds and gains nothing.
    options: dict[str, Any] = {"xla_backend_optimization_level": 1}
    if quickly:  # the older code generator is ten times as quick on many small operations
        options["xla_cpu_use_fusion_emitters"] = False
    try:
        jax.jit(lambda: None, compiler_options=options).lower().compile()
    except RuntimeError:
        return None
    return options


def cached(tape: Tape, use: Hashable, build: Callable[[Tape], Any]) -> Any:
    """Return the program for this use of a tape, built only if it is new."""
    key = use, tape.signature
    program = _PROGRAMS.get(key) or build(tape)
    with _PROGRAMS_LOCK:
        _PROGRAMS[key] = _PROGRAMS.pop(key, program)
        if len(_PROGRAMS) > _MOST_PROGRAMS:
            del _PROGRAMS[next(iter(_PROGRAMS))]  # the one unused for longest
    return program
