"""How far a solve goes."""

from jaxreg.core.tree import Array, Node, static

DEFAULT_MAX_STEPS = 50_000
FIRST_TRY_STEPS = 2_000
SWEEP_TOL = 1e-4  # of the gradient at the null model
SWEEP_TOL_OF_LAM = 1e-2
PRECISE_BELOW = 1e-6  # a tolerance or a span of lam beyond this needs Newton steps


class Accuracy(Node):
    tol: Array | None
    max_steps: Array
    gives_up: Array  # a sweep skips the rest once a point runs out of steps, since it will be tried again
    precise: bool = static()  # take Newton steps, in the data's own precision
    relaxed: bool = static()  # with no `tol`, stop at a sweep's tolerance and not at the precision of the dtype
