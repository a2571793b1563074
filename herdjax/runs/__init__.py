"""Calling an expensive function, so that no evaluation is lost, repeated or misplaced."""

from herdjax.runs.study import EvaluationError, Study

__all__ = ["EvaluationError", "Study"]
