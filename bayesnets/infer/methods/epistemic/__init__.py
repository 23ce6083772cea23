"""Networks with an epistemic index: a user's ``enn``, the ``epinet`` and the ``hypermodel``."""
