"""Regression in pure-functional JAX: a model says what to fit, and five verbs take any model."""

from jaxreg import basis, families, folds, penalties, solvers
from jaxreg.anova import Anova, anova
from jaxreg.core.failure import ConvergenceError, ConvergenceWarning
from jaxreg.data.survival import Survival
from jaxreg.engine.planning import MemoryLimitError
from jaxreg.folds import Folds
from jaxreg.formula import design
from jaxreg.minimization import Minimum, minimize
from jaxreg.models.base import Model
from jaxreg.models.bayesian import BayesianFit, BayesianRidge
from jaxreg.models.bridge import Bridge
from jaxreg.models.components import PCR, PLS, PCRFit
from jaxreg.models.concave import MCP, SCAD
from jaxreg.models.custom import Penalized
from jaxreg.models.fused import FusedLasso, fused_signal
from jaxreg.models.gam import GAM
from jaxreg.models.glm import GLM
from jaxreg.models.group import GroupLasso
from jaxreg.models.lars import Lars
from jaxreg.models.local import LocalRegression, Loess
from jaxreg.models.multi_task import MultiTaskLasso
from jaxreg.models.net import ElasticNet, Lasso
from jaxreg.models.ols import OLS
from jaxreg.models.relaxed import RelaxedLasso
from jaxreg.models.ridge import Ridge
from jaxreg.models.spline import SmoothingSpline
from jaxreg.models.stagewise import Stagewise
from jaxreg.models.subsets import BestSubset, Stepwise
from jaxreg.results.additive import CoxGAMFit, GAMFit
from jaxreg.results.cross_validation import CrossValidation
from jaxreg.results.fit import Fit
from jaxreg.results.inference import CoxFit, GLMFit, MultinomialFit, OLSFit
from jaxreg.results.linear import LinearFit
from jaxreg.results.outputs import MultiOutputFit
from jaxreg.results.path import Path
from jaxreg.results.ridge import RidgeFit
from jaxreg.results.smooth import LocalFit, SplineFit
from jaxreg.results.survival import SurvivalFit
from jaxreg.results.tuned import Tuned
from jaxreg.saving import load, save
from jaxreg.simulation import BiasVariance, bias_variance
from jaxreg.tuning import tune
from jaxreg.verbs import cross_validate, cv_loss, fit, path

__version__ = "0.1.0"

__all__ = [
    "GAM",
    "GLM",
    "MCP",
    "OLS",
    "PCR",
    "PLS",
    "SCAD",
    "Anova",
    "BayesianFit",
    "BayesianRidge",
    "BestSubset",
    "BiasVariance",
    "Bridge",
    "ConvergenceError",
    "ConvergenceWarning",
    "CoxFit",
    "CoxGAMFit",
    "CrossValidation",
    "ElasticNet",
    "Fit",
    "Folds",
    "FusedLasso",
    "GAMFit",
    "GLMFit",
    "GroupLasso",
    "Lars",
    "Lasso",
    "LinearFit",
    "LocalFit",
    "LocalRegression",
    "Loess",
    "MemoryLimitError",
    "Minimum",
    "Model",
    "MultiOutputFit",
    "MultiTaskLasso",
    "MultinomialFit",
    "OLSFit",
    "PCRFit",
    "Path",
    "Penalized",
    "RelaxedLasso",
    "Ridge",
    "RidgeFit",
    "SmoothingSpline",
    "SplineFit",
    "Stagewise",
    "Stepwise",
    "Survival",
    "SurvivalFit",
    "Tuned",
    "anova",
    "basis",
    "bias_variance",
    "cross_validate",
    "cv_loss",
    "design",
    "families",
    "fit",
    "folds",
    "fused_signal",
    "load",
    "minimize",
    "path",
    "penalties",
    "save",
    "solvers",
    "tune",
]
