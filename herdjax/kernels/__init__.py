"""Positive semidefinite kernels."""

from herdjax.kernels.base import Kernel, Scaled, Sum
from herdjax.kernels.product import Brownian, PeriodicSobolev, Product, ProductMatern
from herdjax.kernels.radial import IMQ, RBF, Matern, Radial, RationalQuadratic

__all__ = [
    "IMQ",
    "RBF",
    "Brownian",
    "Kernel",
    "Matern",
    "PeriodicSobolev",
    "Product",
    "ProductMatern",
    "Radial",
    "RationalQuadratic",
    "Scaled",
    "Sum",
]
