"""Examine a finished fit while its training rows are at hand, at a small share of its cost."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from bayesnets.errors import ConvergenceWarning, warn
from bayesnets.infer.approximation import PARETO_K
from bayesnets.infer.centring import fine_tunes
from bayesnets.infer.copies import (
    are_repeated,
    effective_rows,
    firsts_of,
    places_of,
    sample_by_weight,
)
from bayesnets.infer.feasible import advice_on_walls
from bayesnets.infer.method import Method
from bayesnets.infer.overfitting import check_overfitting
from bayesnets.infer.precision import advice_on_precision, check_rare_events
from bayesnets.infer.problem import Problem
from bayesnets.infer.raw_inputs import check_raw_inputs
from bayesnets.infer.tallies import spelled_out
from bayesnets.infer.tuning.final import DOUBTED_LABELS
from bayesnets.infer.unbridled import check_unbridled, check_unmeasured_noise
from bayesnets.infer.whitening import OTHER_MODES
from bayesnets.model.inputs import Batch
from bayesnets.model.symmetry import frozen_weights, is_network
from bayesnets.nn.bnn import BNN
from bayesnets.posterior.checks import collapse
from bayesnets.posterior.checks.kin import check_kin
from bayesnets.posterior.checks.memory import check_memories
from bayesnets.posterior.checks.mixing import check_chains
from bayesnets.posterior.checks.report import Finding, Report
from bayesnets.posterior.checks.series import check_series
from bayesnets.posterior.checks.training_rows import (
    MOST_MEMORISED,
    ROWS,
    TrainingRows,
    is_table,
    with_all_targets,
)
from bayesnets.posterior.checks.validation import check_validation
from bayesnets.posterior.draws import FitResult
from bayesnets.runtime.data import Data, Stream, Table

_FEWEST_STEPS = 300  # a shorter run is one of a series, or a trial, and checks would slow it
_MORE_DRAWS = 32  # with fewer, a wide posterior would seem to cover too little
# An exact posterior may pass through its rows too, and is honest between them, unless they
# repeat, or point estimates or frozen layers have learned them first. Minibatch chains begin at an
# overfitted mode, which they leave less well.
_EXPLORE_THE_NOISE = ("nuts", "hmc", "mclmc")
_EXPLORE_THE_WEIGHTS = (*_EXPLORE_THE_NOISE, "sghmc")
_OF_A_POOR_FIT = (
    collapse.check_signal,
    collapse.check_width,
    collapse.check_score,
    collapse.check_tails,
    collapse.check_dispersion,
)


@torch.no_grad()
def examined(problem: Problem, method: Method, result: FitResult, whole: Problem) -> FitResult:
    """Return the result with its findings: the method's own, and those that apply to any.

    ``whole`` is the problem before any frozen layers were run once and for all.
    """
    result, findings = replace(result, method=method.name), []
    if result.stats:
        depth = getattr(method, "max_tree_depth", None)
        findings += check_chains(result, problem.model, problem.some_rows.x, depth)
    findings += problem.findings.values()
    # How far an optimiser went says nothing once the draws themselves have been put to the test.
    if (result.stats or PARETO_K in problem.findings) and not result.points:
        findings = [finding for finding in findings if "optimiser" not in finding.check]
    if result.draws.count == 1:  # a point claims no share of the mass
        findings = [finding for finding in findings if finding.check != OTHER_MODES]
    if first := next((finding.problem for finding in findings if finding.problem), ""):
        walls = advice_on_walls(problem.model) if result.stats else ""  # an optimiser would raise
        advised = first + walls + advice_on_precision(problem)
        findings = [f._replace(problem=advised) if f.problem == first else f for f in findings]
    findings += check_rare_events(whole, result)
    if problem.model.has_rows:
        # A frozen base may have been trained on these very rows, which only their columns show.
        on_rows = whole if is_table(whole.some_rows.x) else problem
        findings += _on_training_rows(on_rows, method, result)
    is_judged = any(f.problem or f.check == collapse.CLAIMED_ERROR for f in findings)
    if _is_long(problem, result) and not is_judged:
        findings += check_unbridled(problem, result)
    if problem.validation:
        findings += _on_validation_rows(problem, result, problem.validation.rows)
    if isinstance(whole.function, BNN) and whole.function.earlier:
        findings += check_memories(whole.model, result, whole.function.earlier.memories)
    keeps_weights = problem.start.is_trained and not fine_tunes(problem.start, method)
    is_trained_here = "loss" in result.history and (not keeps_weights or method.takes_index)
    if isinstance(whole.data, Stream) and is_trained_here:
        findings += _on_order(whole.data)
    return replace(result, findings=findings)


def warn_of_problems(findings: Iterable[Any], is_final: bool = True) -> None:
    """Raise one warning for all that is wrong."""
    if problems := Report(Finding(*finding) for finding in findings).problems:
        figures = ["posterior.check() has the figures."] if is_final else []
        warn("\n".join([*problems, *figures]), ConvergenceWarning)


def _seen_of(problem: Problem, result: FitResult) -> tuple[TrainingRows, bool]:
    """Return the training rows to examine, and whether a network's rows repeat."""
    model, data, rows = problem.model, problem.data, problem.some_rows
    has_columns = _is_long(problem, result) and is_table(rows.x) and model.shortcuts.minibatches
    # A fit of a trained network reads its loader so seldom that one more pass would be felt.
    may_gather = len(data) <= MOST_MEMORISED and not problem.start.is_trained
    if has_columns and may_gather and isinstance(data, Stream):
        data = data.gathered()
    share, counts, is_repeated = len(rows.y) / len(data), rows.weight.cpu(), False
    if has_columns and isinstance(data, Table):
        data = Table(spelled_out(data.rows)) if may_gather else data
        is_small, seed = len(data) <= MOST_MEMORISED and is_network(model), problem.seed / "rows"
        if is_repeated := is_small and are_repeated(whole := data.everything()):
            # It is the heavy rows that a network learns by heart, and they may be few.
            rows = sample_by_weight(whole, ROWS, seed)
            share = min(len(rows.y) / effective_rows(whole), 1)
        else:
            rows = next(data.shuffled(ROWS, seed))
            share = len(rows.y) / len(data)
        rows, counts = _one_at_each_place(rows)  # or a row left out would be predicted by its twin
        is_whole = with_all_targets(rows)  # the simple model takes no gaps
        rows, counts = rows.take(is_whole), counts[is_whole.cpu()]
        share *= len(rows.y) / len(is_whole)
    if model.shortcuts.chunks:
        rows, counts = rows.take(rows.weight > 0), counts[rows.weight.cpu() > 0]
    return TrainingRows(model, result, rows, data, share, counts=counts), is_repeated


def _on_training_rows(problem: Problem, method: Method, result: FitResult) -> list[Finding]:
    seen, is_repeated = _seen_of(problem, result)
    rows, is_shuffled = len(seen.rows.y), isinstance(seen.data, Table)
    findings = collapse.check_reach(seen, is_shuffled)
    if not _is_long(problem, result) or rows < 2 or any(finding.problem for finding in findings):
        return findings
    findings += check_raw_inputs(problem, seen)
    if not result.stats:
        findings += collapse.check_members(seen) + check_unmeasured_noise(problem, seen)
    if is_shuffled and rows <= ROWS:
        findings += check_kin(seen)
        for check in (check_series, *_OF_A_POOR_FIT):
            findings += (found := check(seen))
            if any(finding.problem for finding in found):  # the rest would repeat it, or be misled
                break
        is_repeated = is_repeated and seen.may_memorise
        is_held_out = bool(problem.settled) or problem.validation is not None
        is_given = result.points or frozen_weights(problem.model)
        explores = "" if is_repeated or is_given else result.method
        if explores not in _EXPLORE_THE_NOISE:
            findings += (found := collapse.check_noise(seen, is_held_out, is_repeated))
            if not any(finding.problem for finding in found):
                findings += collapse.check_residuals(seen, is_held_out)
        if explores not in _EXPLORE_THE_WEIGHTS:
            folds = problem.settled.get(DOUBTED_LABELS, 1)
            findings += collapse.check_confidence(seen, is_held_out, is_repeated, folds)
    if not any(finding.problem for finding in findings):
        findings += check_overfitting(problem, method, seen)
    return findings


def _on_validation_rows(problem: Problem, result: FitResult, data: Data) -> list[Finding]:
    is_cheap = isinstance(data, Table) and _is_long(problem, result)
    if not (is_cheap and problem.model.shortcuts.minibatches):
        return []
    rows = next(data.shuffled(ROWS, problem.seed / "rows"))
    rows = rows.take(rows.weight > 0)
    share = len(rows.y) / len(data)
    return check_validation(TrainingRows(problem.model, result, rows, data, share, _MORE_DRAWS))


def _on_order(data: Stream) -> list[Finding]:
    trouble = (
        "The DataLoader's rows seem sorted by their targets, and cannot be shuffled here. A run "
        "then follows its latest batches, and forgets the others. Shuffle the rows, or pass arrays."
    )
    return [Finding("rows in order", 1, "0", trouble)] if data.stays_sorted else []


def _is_long(problem: Problem, result: FitResult) -> bool:
    """Tell whether checks are worth their time: after a long run, here or before the fit."""
    if problem.start.is_trained and is_table(problem.some_rows.x):
        return True
    return "loss" in result.history and result.history["loss"].shape[1] >= _FEWEST_STEPS


def _one_at_each_place(rows: Batch) -> tuple[Batch, Tensor]:
    """Return the first row at each place, and the weight of all the rows there."""
    places = places_of(rows)
    firsts = firsts_of(places)
    return rows.take(firsts), places.bincount(rows.weight.cpu().double())[places[firsts]]
