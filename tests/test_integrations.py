import sys

import numpy as np
import pandas as pd
import polars as pl
import pytest
from helpers import close, curve, problem
from sklearn import linear_model, model_selection, pipeline, preprocessing
from sklearn.utils.estimator_checks import parametrize_with_checks

import jaxreg as jr
from jaxreg import plot
from jaxreg.sklearn import Classifier, Regressor

X, y = problem(p=4)
COLUMNS = dict(zip("abcd", X.T))
LIBRARIES = pytest.mark.parametrize("library", [pd, pl], ids=["pandas", "polars"])


@LIBRARIES
def test_frames_are_matched_by_name(library):
    frame = library.DataFrame(COLUMNS)
    fit = jr.fit(jr.OLS(), frame, library.Series(y), weights=library.Series(np.ones(60)))
    assert "\nc  " in repr(fit)
    close(fit.predict(library.DataFrame({"text": ["x"] * 60} | dict(reversed(COLUMNS.items())))), fit.predict(X))
    assert jr.cv_loss(jr.OLS(), frame, y, folds=library.Series(list("pq") * 30)) > 0
    with pytest.raises(ValueError, match="lacks the column 'd'"):
        fit.predict(frame[["a", "b", "c"]])
    with pytest.raises(TypeError, match=r"column 'b'.*jr\.design"):
        jr.fit(jr.OLS(), library.DataFrame(COLUMNS | {"b": ["1"] * 60}), y)
    with pytest.raises(ValueError, match=r"missing.*row 59, column 1 \('b'\)"):
        jr.fit(jr.OLS(), library.DataFrame(COLUMNS | {"b": [True, False] * 29 + [True, None]}), y)


def test_a_shuffled_index_is_refused():
    with pytest.raises(ValueError, match=r"y\.loc\[X\.index\]"):
        jr.fit(jr.OLS(), pd.DataFrame(X), pd.Series(y)[::-1])


@LIBRARIES
def test_formulas(library):
    columns = {"y": y, "x": X[:, 0], "z": np.exp(X[:, 1]), "g": list("uvw") * 20}
    frame = library.DataFrame(columns)
    made = jr.design("y ~ . + bs(x, df=5) + x:z + log(z) + cut(z, 3) + poly(x, 2)", frame)
    assert np.bincount(made.groups).tolist() == [1, 1, 2, 5, 1, 2, 2, 1]
    close(made.X[:, made.groups == 3], jr.basis.bspline(X[:, 0], df=5)(X[:, 0]))
    close(made.transform(frame[4:6]), made.X[4:6])
    assert "g[T.v]" in repr(jr.fit(jr.OLS(), made.X, made.y))
    with pytest.raises(ValueError, match=r"never saw.*'q'"):
        made.transform(library.DataFrame(columns | {"g": ["q"] * 60}))
    for gap in (
        {"x": np.r_[np.nan, X[1:, 0]]},
        {"g": [None, *columns["g"][1:]]},
        {"y": np.r_[np.nan, y[1:]]},
    ):
        with pytest.raises(ValueError, match="missing"):
            jr.design("y ~ x + g", library.DataFrame(columns | gap))


def test_plots_draw_the_results():
    cv = jr.cross_validate(jr.Lasso(), pd.DataFrame(COLUMNS), y)
    ax = plot.path(cv, "df")
    close(next(line for line in ax.lines if line.get_label() == "b").get_ydata(), cv.path.coef[:, 1])
    assert plot.cv(cv, ax=ax) is ax and ax.lines[-1].get_xdata()[0] == cv.best_1se.model.lam
    close(plot.residuals(cv.best, X, y).collections[0].get_offsets()[:, 1], y - cv.best.predict(X))
    fit = jr.fit(jr.SmoothingSpline(0.01), *curve())
    line = plot.smooth(fit).lines[0]
    close(line.get_ydata(), fit.predict(line.get_xdata()))


def test_estimators_in_a_pipeline_and_a_search():
    grid = [0.02, 0.2, 1.0]
    ours, theirs = (
        model_selection.GridSearchCV(
            pipeline.Pipeline([("scale", preprocessing.StandardScaler()), ("fit", last)]), {name: grid}, cv=3
        )
        for last, name in (
            (Regressor(jr.Lasso()), "fit__model__lam"),
            (linear_model.Lasso(tol=1e-12), "fit__alpha"),
        )
    )
    close(ours.fit(X, y).cv_results_["mean_test_score"], theirs.fit(X, y).cv_results_["mean_test_score"])
    classifier = Classifier(jr.Ridge(0.1, standardize=False)).fit(X, y > 1)
    close(
        classifier.predict_proba(X),
        linear_model.LogisticRegression(C=1 / 6, tol=1e-12).fit(X, y > 1).predict_proba(X),
    )


@parametrize_with_checks([Regressor(), Classifier()])
def test_scikit_learn_conventions(estimator, check):
    check(estimator)


def test_a_missing_extra_names_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "formulaic", None)
    with pytest.raises(ImportError, match="pip install formulaic"):
        jr.design("y ~ a", COLUMNS)
