"""Weights, estimates and error measures for points that are given."""

from herdjax.quadrature.bq import bq, bq_weights
from herdjax.quadrature.discrepancy import kernel_mean, mmd
from herdjax.quadrature.estimate import Estimate
from herdjax.quadrature.fitting import fit
from herdjax.quadrature.rule import Rule
from herdjax.quadrature.two_sample import mmd_squared

__all__ = ["Estimate", "Rule", "bq", "bq_weights", "fit", "kernel_mean", "mmd", "mmd_squared"]
