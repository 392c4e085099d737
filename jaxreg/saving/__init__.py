"""Keep a result in one file of JSON and arrays, which loads without running any code from it."""

from jaxreg.saving.results import load, save

__all__ = ["load", "save"]
