"""The solvers that the models use. Pass one as `solver=` to a verb or to `jr.minimize`, or drive it yourself."""

from jaxreg.solvers.active_set import ActiveSet
from jaxreg.solvers.base import Solver, State
from jaxreg.solvers.function_datafit import FunctionDataFit
from jaxreg.solvers.splitting import ADMM, FISTA, Hybrid

__all__ = ["ADMM", "FISTA", "ActiveSet", "FunctionDataFit", "Hybrid", "Solver", "State"]
