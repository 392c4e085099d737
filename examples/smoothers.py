"""Every basis and smoother, with 95% bands, on the Nile's yearly flow (Cobb, 1978), which statsmodels ships.

The picture goes to the file named, or to smoothers.png.
"""

import sys

import numpy as np
from matplotlib import pyplot
from statsmodels.datasets import nile

import jaxreg as jr
from jaxreg import plot

data = nile.load_pandas().data
x, y = data["year"], data["volume"]
figure, axes = pyplot.subplots(2, 4, figsize=(13, 5.5), sharex=True, sharey=True, layout="constrained")

bases = {
    "polynomial, degree 4": jr.basis.polynomial(x, 4),
    "steps, 7 bins": jr.basis.step(x, bins=7),
    "B-spline, df 7": jr.basis.bspline(x, df=7),
    "natural spline, df 6": jr.basis.natural_spline(x, df=6),
}
grid = np.linspace(x.min(), x.max(), 400)
for ax, (title, basis) in zip(axes[0], bases.items()):
    fit = jr.fit(jr.OLS(), basis(x), y)
    ax.scatter(x, y, s=10, color="0.55", alpha=0.6, linewidths=0)
    ax.plot(grid, fit.predict(basis(grid)))
    ax.fill_between(grid, *fit.interval(basis(grid)).T, alpha=0.25, linewidth=0)
    ax.set_title(title)

smoothers = {
    "smoothing spline, by GCV": jr.fit(jr.SmoothingSpline(), x, y),
    "robust loess, span 0.4": jr.fit(jr.Loess(0.4, robust=3), x, y),
    "local linear, by leave-one-out": jr.cross_validate(jr.LocalRegression(), x, y, folds="loo").best,
    "15 nearest neighbours": jr.fit(jr.LocalRegression(neighbors=15, degree=0), x, y),
}
for ax, (title, fit) in zip(axes[1], smoothers.items()):
    plot.smooth(fit, x, y, ax=ax).set_title(title)
    ax.label_outer()
figure.savefig(sys.argv[1] if len(sys.argv) > 1 else "smoothers.png", dpi=80)
