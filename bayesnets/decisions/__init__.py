"""Act on predictions: abstain, weigh costs and tails, choose what to label and what to try."""

from bayesnets.decisions.abstention import flag_for_review, risk_coverage
from bayesnets.decisions.acquisition import acquire
from bayesnets.decisions.active import ActiveLearner
from bayesnets.decisions.bandit import Bandit
from bayesnets.decisions.costs import best_action, expected_costs
from bayesnets.decisions.error_control import ErrorControl
from bayesnets.decisions.tails import expected_shortfall, value_at_risk

__all__ = [
    "ActiveLearner",
    "Bandit",
    "ErrorControl",
    "acquire",
    "best_action",
    "expected_costs",
    "expected_shortfall",
    "flag_for_review",
    "risk_coverage",
    "value_at_risk",
]
