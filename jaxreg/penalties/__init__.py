"""Penalties: pytrees with `value(x)` and `prox(v, step)`, for `jr.minimize` and `jr.Penalized`."""

from jaxreg.penalties.base import Penalty
from jaxreg.penalties.concave import MCP, SCAD
from jaxreg.penalties.elastic_net import L1, Box, ElasticNet
from jaxreg.penalties.fused import Fused
from jaxreg.penalties.group import Group

__all__ = ["L1", "MCP", "SCAD", "Box", "ElasticNet", "Fused", "Group", "Penalty"]
