"""Losses that any penalty can be paired with."""

from typing import Any

from jaxreg.families.base import Family
from jaxreg.families.cox import Cox
from jaxreg.families.log_link import Gamma, NegativeBinomial, Poisson, Tweedie
from jaxreg.families.outputs import Multinomial
from jaxreg.families.standard import Binomial, Gaussian, Huber

__all__ = [
    "Binomial",
    "Cox",
    "Family",
    "Gamma",
    "Gaussian",
    "Huber",
    "Multinomial",
    "NegativeBinomial",
    "Poisson",
    "Tweedie",
]

_BY_NAME = {
    "gaussian": Gaussian(),
    "binomial": Binomial(),
    "poisson": Poisson(),
    "gamma": Gamma(),
    "cox": Cox(),
    "multinomial": Multinomial(),
}


def as_family(family: Any) -> Family:
    if isinstance(family, Family):
        return family
    if isinstance(family, str) and family in _BY_NAME:
        return _BY_NAME[family]
    raise ValueError(
        f"family must be one of {', '.join(map(repr, _BY_NAME))} or an instance of jr.families.Family, "
        f"such as jr.families.Huber(1.0); got {family!r}"
    )
