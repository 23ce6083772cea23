"""The work of ``Posterior.check``: what the fit found, and what the given rows add."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from bayesnets.model.general.arguments import Call
from bayesnets.model.general.bound import GeneralModel
from bayesnets.model.inputs import take_rows
from bayesnets.posterior.binding import Binding
from bayesnets.posterior.checks.held_out import check_held_out
from bayesnets.posterior.checks.mixing import check_chains
from bayesnets.posterior.checks.report import Finding, Report

if TYPE_CHECKING:
    from bayesnets.predictive.predictive import Predictive

_USUAL_TREE_DEPTH = 8  # a file of version 0.1 does not say


def report_of(binding: Binding, call: Call, predict: Callable[..., "Predictive"]) -> Report:
    """Return the report on a posterior, whose method ``predict`` is."""
    if call.x is None and call.y is not None:
        raise ValueError("Pass the held-out inputs x along with y.")
    result = binding.result
    findings = [Finding(*finding) for finding in result.findings]
    if not findings and (result.stats or result.method == "adopted"):
        findings = _of_chains(binding, call)
    return Report(findings if call.is_empty else findings + _of_rows(binding, call, predict))


def _of_chains(binding: Binding, call: Call) -> list[Finding]:
    """Examine draws that came with no findings: adopted ones, or those in a file of version 0.1."""
    result, model, x = binding.result, None, None
    if call.is_empty and binding.schema:
        call = Call(binding.schema.invented_rows())
    if not call.is_empty:
        model = binding.model_of(call)
        if model.has_rows:
            x = model.convert((call.rows(model.function) or (call.x,))[0])
            x = take_rows(x, slice(32)) if model.shortcuts.chunks else x
    return check_chains(result, model, x, _USUAL_TREE_DEPTH if result.method == "nuts" else None)


def _of_rows(binding: Binding, call: Call, predict: Callable[..., "Predictive"]) -> list[Finding]:
    if call.x is not None and call.y is None:
        return []
    outline = binding.result.outline
    if outline.has_rows and binding.schema and (rows := call.rows(binding.function)):
        if rows[1] is None:
            return []
        pred = predict(rows[0])
        is_censored = pred.rescoring is not None or "factors" in pred.terms
        targets = {"": (pred, rows[1], is_censored)}
    else:
        model = binding.model_of(call, by_rows=False)
        assert isinstance(model, GeneralModel)
        args, kwargs = model.arguments
        sites = {n: o for n, o in model.first.observations.items() if n in model.first.given}
        targets = {
            f" of {name!r}" * (len(sites) > 1): (
                predict(args=args, kwargs=kwargs, observed=name),
                observation.value,
                name in outline.censored or model.makes_up_for(name),
            )
            for name, observation in sites.items()
        }
    findings = []
    for label, (pred, y, is_censored) in targets.items():
        if is_censored:
            raise ValueError(
                "The model censors, masks or reweighs rows by their targets, so those that remain "
                "cannot show its coverage. Call check() without rows, and score with log_prob."
            )
        for check, value, wanted, problem in check_held_out(pred, y):
            where = f"For the site{label[3:]}: " * bool(label and problem)
            findings.append(Finding(check + label, value, wanted, where + problem))
    return findings
