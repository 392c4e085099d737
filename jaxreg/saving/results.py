"""`save` and `load`, and what a saved result leaves out."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxreg.anova import Anova
from jaxreg.basis import Basis
from jaxreg.core.tree import Node
from jaxreg.minimization import Minimum
from jaxreg.models.base import Model
from jaxreg.results.cross_validation import CrossValidation
from jaxreg.results.fit import Fit, map_fits
from jaxreg.results.path import Path
from jaxreg.results.tuned import Tuned
from jaxreg.saving import archive, versions
from jaxreg.saving.decoding import decode
from jaxreg.saving.encoding import encode
from jaxreg.simulation import BiasVariance

_RESULTS = (Fit, Path, CrossValidation, Tuned, Anova, BiasVariance, Minimum, Model, Basis)


def save(result: Node, file: archive.File) -> None:
    """Write a result to one file.

    Arrays with an entry for each training row are left out, unless a smoother predicts from them. No suffix is added to
    a path, and a save that fails leaves an earlier file there whole.

    Args:
        result: Any result, a model or a basis.
        file: A path, or a file object in binary mode.

    Examples:
        >>> import io
        >>> fit, file = jr.fit(jr.OLS(), X, y), io.BytesIO()
        >>> jr.save(fit, file)
        >>> np.array_equal(jr.load(io.BytesIO(file.getvalue())).predict(X), fit.predict(X))
        True
    """
    if not isinstance(result, _RESULTS):
        raise TypeError(f"save takes a result, a model or a basis, and then the file; got {type(result).__name__}")
    archive.write(versions.stamped(encode(_without_rows(result))), file)


def load(file: archive.File, context: Mapping[str, Any] | None = None) -> Any:
    """Read what `save` wrote. No code from the file is run.

    A name that `context` lacks, a damaged file, or one from a later format is a `ValueError`.

    Args:
        file: A path, or a file object in binary mode.
        context: Your own functions, penalties and families, which are saved by name. It maps each name to the function,
            the class or an instance.

    Returns:
        The result, model or basis.

    Examples:
        >>> import io
        >>> class Quartic(jr.families.Family):
        ...     scale: float
        ...     def loss(self, y, eta):
        ...         return ((y - eta) / self.scale) ** 4
        >>> jr.save(jr.GLM(Quartic(2.0)), file := io.BytesIO())
        >>> jr.load(io.BytesIO(file.getvalue()), context={"Quartic": Quartic})
        GLM(family=Quartic(scale=2.0))
    """
    if not isinstance(context, Mapping | None):
        raise TypeError(f"context must be a dict from names to your own objects; got {type(context).__name__}")
    result = decode(versions.migrated(archive.read(file)), context or {})
    if not isinstance(result, _RESULTS):
        raise archive.damaged("it holds no result")
    return result


def _without_rows(result: Node) -> Node:
    if isinstance(result, Model):
        return result.without_rows()
    if isinstance(result, Tuned):
        result = result._with(model=result.model.without_rows())
    if isinstance(result, CrossValidation):
        best, losses = result.best, result.fold_loss
        rows = len(best.training_x) if best.is_costly else best.count
        # With a fold for each row, an array of no columns stays, so that the count of folds can still be printed.
        result = result._with(predictions=None, fold_loss=losses[:, :0] if np.any(len(losses) >= rows) else losses)
    return map_fits(lambda fit: fit._without_rows(), result)
