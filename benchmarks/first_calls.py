"""Seconds that a first call takes beyond a warm one: first ever, and in a second process, on three more rows.

python benchmarks/first_calls.py [START OF A CALL ...]
"""

import os
import subprocess
import sys
import tempfile

PROGRAM = """
import sys, time, numpy as np, scipy.sparse, jaxreg as jr
rng = np.random.default_rng(int(sys.argv[1]))
X = rng.normal(size=(330 + int(sys.argv[1]), 20))
x, y = X[:, 0], X[:, :3].sum(1) + rng.normal(size=len(X))
survival, sparse = jr.Survival(np.exp(-y), y > -2), scipy.sparse.csr_array(X * (X > 1))
wide = np.hstack([X, rng.normal(size=(len(X), 1480))])[: len(X) - 180]
def seconds():
    start = time.perf_counter()
    jr.{call}
    return time.perf_counter() - start
print(seconds() - seconds())
"""
SWEPT = [
    "Lasso(), X, y", "Lasso(), wide, y[: len(wide)]", "Lasso(), sparse, y", "Lasso(family='binomial'), X, y > 0",
    "Lasso(family='cox'), X, survival", "ElasticNet(), X, y", "Ridge(), X, y",
    "GroupLasso(groups=np.arange(20) // 4), X, y", "FusedLasso(), X, y", "Bridge(q=1.5), X, y", "OLS(), X, y",
    "BayesianRidge(), X, y", "BestSubset(), X, y", "Stepwise(), X, y", "Lars(), X, y", "Stagewise(), X, y",
    "PCR(), X, y", "PLS(), X, y", "SmoothingSpline(), x, y", "Loess(), x, y", "LocalRegression(), x, y",
    "GLM('binomial'), X, y > 0", "Lasso(family='multinomial'), X, X[:, :3].argmax(1)",
    "MultiTaskLasso(), X, X[:, :3] + y[:, None]", "RelaxedLasso(), X, y", "MCP(), X, y", "GAM(), X[:, :4], y",
]  # fmt: skip
CALLS = [f"cross_validate(jr.{arguments})" for arguments in SWEPT] + [
    "fit(jr.Lasso(0.1), X, y)",
    "tune(jr.Lasso(), X, y)",
]

print("| Call | First ever, s | Stored, s |\n|---|---|---|")
for call in CALLS:
    if len(sys.argv) > 1 and not call.startswith(tuple(sys.argv[1:])):
        continue
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-c", PROGRAM.format(call=call)]
        environment = os.environ | {"JAXREG_CACHE_DIR": folder}
        first, stored = (float(subprocess.check_output([*command, more], env=environment)) for more in "03")
    print(f"| `{call}` | {first:.1f} | {stored:.2f} |", flush=True)
