"""Design matrices from R-style formulas."""

from jaxreg.formula.learned import LearnedFormula, from_record
from jaxreg.formula.matrices import FormulaDesign, design

__all__ = ["FormulaDesign", "LearnedFormula", "design", "from_record"]
