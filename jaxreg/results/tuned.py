"""The outcome of tuning by gradient."""

from typing import Any

from jaxreg.core.tree import Array, Node
from jaxreg.results import text
from jaxreg.results.fit import Fit


class Tuned[FitType: Fit](Node):
    """The best `model` seen, its `fit` on all rows, its CV `loss`, and the `history` of losses that were tried."""

    model: Any
    fit: FitType
    loss: Array
    history: Array

    def __repr__(self) -> str:
        if not text.printable(self.history):
            return "Tuned(...)"
        steps = f"from {text.number(self.history[0])} to {text.number(self.loss)} in {len(self.history)} evaluations"
        return f"Tuned {self.model!r}\nCV loss {steps}"
