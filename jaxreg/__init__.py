"""Regression in pure-functional JAX."""

from jaxreg import families, folds
from jaxreg.core.failure import ConvergenceError, ConvergenceWarning
from jaxreg.data.dataset import Survival
from jaxreg.folds import Folds
from jaxreg.models.base import Model
from jaxreg.models.net import ElasticNet, Lasso
from jaxreg.models.ridge import Ridge
from jaxreg.results.cross_validation import CrossValidation
from jaxreg.results.fit import Fit
from jaxreg.results.path import Path
from jaxreg.verbs import cross_validate, cv_loss, fit, path
from jaxreg.models.bridge import Bridge
from jaxreg.models.custom import Penalized
from jaxreg.models.fused import FusedLasso, fused_signal
from jaxreg.models.group import GroupLasso
from jaxreg.results.tuned import Tuned
from jaxreg.tuning import tune
from jaxreg.models.bayesian import BayesianRidge
from jaxreg.models.components import PCR, PLS
from jaxreg.models.lars import Lars
from jaxreg.models.ols import OLS
from jaxreg.models.stagewise import Stagewise
from jaxreg.models.subsets import BestSubset, Stepwise
from jaxreg.simulation import bias_variance
