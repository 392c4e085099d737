"""Optional packages, imported only when used."""

import importlib
from typing import Any


def require(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = {"sklearn": "scikit-learn"}.get(module.split(".")[0], module.split(".")[0])
        raise ImportError(
            f'this part of jaxreg needs {package}: run `pip install {package}`, or `pip install ".[{extra}]"` in a '
            f"checkout of jaxreg, which installs jaxreg[{extra}]"
        ) from error
