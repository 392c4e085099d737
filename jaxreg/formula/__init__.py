"""Design matrices from R-style formulas."""

from jaxreg.formula.matrices import FormulaDesign, design

__all__ = ["FormulaDesign", "design"]
