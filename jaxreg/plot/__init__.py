"""Pictures of results, on matplotlib. Each function draws on `ax`, or on a new figure, and returns its `Axes`."""

from jaxreg.plot.additive import terms
from jaxreg.plot.curves import smooth, survival
from jaxreg.plot.diagnostics import residuals
from jaxreg.plot.sweeps import cv, path

__all__ = ["cv", "path", "residuals", "smooth", "survival", "terms"]
