"""How far a solve goes."""

from jaxreg.core.tree import Array, Node, static

DEFAULT_MAX_STEPS = 50_000
SWEEP_TOL = 1e-4  # of the gradient at the null model
SWEEP_TOL_OF_LAM = 1e-2
PRECISE_BELOW = 1e-6  # a tolerance or a span of lam beyond this needs Newton steps


class Accuracy(Node):
    tol: Array | None
    max_steps: Array
    precise: bool = static()  # with no `tol`, solve to the precision of the dtype
