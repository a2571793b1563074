"""Calling an expensive function, so that no evaluation is lost, repeated or misplaced."""

from herdjax.runs.calls import EvaluationError
from herdjax.runs.study import Study

__all__ = ["EvaluationError", "Study"]
