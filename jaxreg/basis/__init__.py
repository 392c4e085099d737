"""Design matrices of one predictor, as R's `poly`, `cut`, `bs` and `ns` make them.

Each function returns a pytree that keeps what it learned from x. Calling it on new values gives their rows
`(m, columns)`, without an intercept column. A NaN gives a row of NaN.
"""

from jaxreg.basis.base import Basis
from jaxreg.basis.simple import polynomial, step
from jaxreg.basis.splines import bspline, natural_spline

__all__ = ["Basis", "bspline", "natural_spline", "polynomial", "step"]
