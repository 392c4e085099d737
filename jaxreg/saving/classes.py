"""The classes that a file may hold, under names that stay the same when a class is renamed or moved."""

import dataclasses
from typing import Any

from jaxreg import families, penalties
from jaxreg.anova import Anova
from jaxreg.basis.penalised import RegressionSpline
from jaxreg.basis.simple import Polynomial, Powers, Step
from jaxreg.basis.splines import BSpline, NaturalSpline
from jaxreg.families.outputs import MultiGaussian
from jaxreg.minimization import Minimum
from jaxreg.models.bayesian import BayesianFit, BayesianRidge
from jaxreg.models.bridge import Bridge
from jaxreg.models.components import PCR, PLS, PCRFit
from jaxreg.models.concave import MCP, SCAD
from jaxreg.models.custom import Penalized
from jaxreg.models.fused import FusedLasso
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
from jaxreg.penalties.custom import _Opaque
from jaxreg.results.additive import CoxGAMFit, GAMFit
from jaxreg.results.cross_validation import CrossValidation
from jaxreg.results.fit import FitMetadata
from jaxreg.results.inference import CoxFit, GLMFit, MultinomialFit, OLSFit
from jaxreg.results.linear import LinearFit
from jaxreg.results.outputs import MultiOutputFit
from jaxreg.results.path import Path
from jaxreg.results.ridge import RidgeFit
from jaxreg.results.smooth import LocalFit, SplineFit
from jaxreg.results.survival import SurvivalFit
from jaxreg.results.tuned import Tuned
from jaxreg.simulation import BiasVariance
from jaxreg.smoothing.additive import AdditiveBasis, Smooth, Terms

CLASSES: dict[str, type] = {
    "Anova": Anova,
    "BiasVariance": BiasVariance,
    "CrossValidation": CrossValidation,
    "Minimum": Minimum,
    "Path": Path,
    "Tuned": Tuned,
    "FitMetadata": FitMetadata,
    "BayesianFit": BayesianFit,
    "CoxFit": CoxFit,
    "CoxGAMFit": CoxGAMFit,
    "GAMFit": GAMFit,
    "GLMFit": GLMFit,
    "LinearFit": LinearFit,
    "LocalFit": LocalFit,
    "MultinomialFit": MultinomialFit,
    "MultiOutputFit": MultiOutputFit,
    "OLSFit": OLSFit,
    "PCRFit": PCRFit,
    "RidgeFit": RidgeFit,
    "SplineFit": SplineFit,
    "SurvivalFit": SurvivalFit,
    "BayesianRidge": BayesianRidge,
    "BestSubset": BestSubset,
    "Bridge": Bridge,
    "ElasticNet": ElasticNet,
    "FusedLasso": FusedLasso,
    "GAM": GAM,
    "GLM": GLM,
    "GroupLasso": GroupLasso,
    "Lars": Lars,
    "Lasso": Lasso,
    "LocalRegression": LocalRegression,
    "Loess": Loess,
    "MCP": MCP,
    "MultiTaskLasso": MultiTaskLasso,
    "OLS": OLS,
    "PCR": PCR,
    "PLS": PLS,
    "Penalized": Penalized,
    "RelaxedLasso": RelaxedLasso,
    "Ridge": Ridge,
    "SCAD": SCAD,
    "SmoothingSpline": SmoothingSpline,
    "Stagewise": Stagewise,
    "Stepwise": Stepwise,
    "family.Binomial": families.Binomial,
    "family.Cox": families.Cox,
    "family.Gamma": families.Gamma,
    "family.Gaussian": families.Gaussian,
    "family.Huber": families.Huber,
    "family.MultiGaussian": MultiGaussian,
    "family.Multinomial": families.Multinomial,
    "family.NegativeBinomial": families.NegativeBinomial,
    "family.Poisson": families.Poisson,
    "family.Tweedie": families.Tweedie,
    "penalty.Box": penalties.Box,
    "penalty.ElasticNet": penalties.ElasticNet,
    "penalty.Fused": penalties.Fused,
    "penalty.Group": penalties.Group,
    "penalty.L1": penalties.L1,
    "penalty.MCP": penalties.MCP,
    "penalty.Opaque": _Opaque,
    "penalty.SCAD": penalties.SCAD,
    "basis.BSpline": BSpline,
    "basis.NaturalSpline": NaturalSpline,
    "basis.Polynomial": Polynomial,
    "basis.Powers": Powers,
    "basis.RegressionSpline": RegressionSpline,
    "basis.Step": Step,
    "additive.Basis": AdditiveBasis,
    "additive.Smooth": Smooth,
    "additive.Terms": Terms,
}
NAMES = {cls: name for name, cls in CLASSES.items()}


def field_names(cls: type) -> tuple[str, ...] | None:
    """Those of a dataclass or a named tuple, and None for any other class."""
    if dataclasses.is_dataclass(cls):
        return tuple(field.name for field in dataclasses.fields(cls))
    return getattr(cls, "_fields", None) if issubclass(cls, tuple) else None


def build(cls: type, fields: dict[str, Any]) -> Any:
    """As unflattening a pytree does, without the constructor, whose conversions the fields have been through."""
    names = field_names(cls)
    if names is None or set(names) != set(fields):
        raise ValueError(f"the file gives {cls.__name__} the fields {sorted(fields)}, and it has {sorted(names or ())}")
    if issubclass(cls, tuple):
        return tuple.__new__(cls, [fields[name] for name in names])
    instance: Any = object.__new__(cls)
    for name in names:
        object.__setattr__(instance, name, fields[name])
    return instance
