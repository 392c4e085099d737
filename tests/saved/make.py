"""Write a small file of each kind of result, what each predicts, and the fields of every class that can be saved.

Run `python tests/saved/make.py`. It writes only the folder of the current format. Every later release must open the
files of a format that has been released, so never run it again for one of those.
"""

import json
from pathlib import Path

import numpy as np
import pandas as pd

import jaxreg as jr
from jaxreg.saving.classes import CLASSES, field_names
from jaxreg.saving.versions import VERSION

FOLDER = Path(__file__).parent / f"format-{VERSION}"


def simulated(n=47):
    rng = np.random.RandomState(0)  # unlike `default_rng`, it gives the same numbers in every release of NumPy
    a, b, site = rng.normal(size=n), rng.uniform(1, 30, n), rng.choice(["north", "south"], n)
    frame = pd.DataFrame({"a": a, "b": b, "site": site, "years": rng.uniform(1, 3, n)}, 100 + np.arange(n))
    frame["y"] = np.sin(a) + b / 20 + 0.3 * rng.normal(size=n)
    frame["yes"] = np.where(a + rng.logistic(size=n) > 0, "yes", "no")
    frame["claims"] = rng.poisson(frame.years * np.exp(b / 20))
    frame["time"], frame["dead"] = np.ceil(10 * rng.exponential(np.exp(-a))) / 10, rng.uniform(size=n) < 0.8
    return frame


FRAME = simulated()


def results():
    f, X = FRAME, FRAME[["a", "b"]]
    small, large = (jr.fit(jr.OLS(), formula, f) for formula in ("y ~ a", "y ~ ns(a, df=2) + log(b) * site"))
    return {
        "ols": large,
        "steps": jr.fit(jr.OLS(), "y ~ cut(b, 3)", f),
        "logistic": jr.fit(jr.GLM("binomial"), "yes ~ poly(a, 2)", f),
        "poisson": jr.fit(jr.GLM("poisson", cov_type="HC0"), "claims ~ b + offset(log(years))", f),
        "cox": jr.fit(jr.GLM("cox"), "Surv(time, dead) ~ a + strata(site)", f),
        "additive": jr.fit(jr.GAM(family="binomial", k=4), "yes ~ site + s(a, by=site)", f),
        "additive_cox": jr.fit(jr.GAM(0.1, family="cox", k=4), X, jr.Survival(f.time, f.dead)),
        "penalised_cox": jr.fit(jr.Lasso(0.05, family="cox"), X, jr.Survival(f.time, f.dead)),
        "float32_targets": jr.fit(jr.Lasso(0.1), X.astype(np.float32), f[["y", "years"]].astype(np.float32)),
        "multinomial": jr.fit(jr.GLM("multinomial"), "cut(b, 3) ~ a", f),
        "multi_task": jr.fit(jr.MultiTaskLasso(0.1), X, f[["y", "years"]]),
        "bayesian": jr.fit(jr.BayesianRidge(), X, f.y),
        "pcr": jr.fit(jr.PCR(1), X, f.y),
        "spline": jr.fit(jr.SmoothingSpline(0.01), f[["a"]], f.y),
        "loess": jr.fit(jr.Loess(0.8), "y ~ a", f),
        "path": jr.path(jr.Ridge(), X, f.y, grid=4),
        "cv": jr.cross_validate(jr.Lasso(), X, f.y, grid=[1, 0.4, 0.1, 0.01], folds=3),
        "tuned": jr.tune(jr.Ridge(0.1), X, f.y, folds=3),
        "anova": jr.anova(small, large),
        "bias_variance": jr.bias_variance(jr.Ridge(), X, f.a, 1.0, grid=4, draws=4),
        "minimum": jr.minimize(lambda x: ((x - np.arange(3)) ** 2).sum(), np.zeros(3), jr.penalties.L1(1.0)),
        "basis": jr.basis.natural_spline(f.a, df=2),
    }


def answers(result):
    """What a user would read from the result, for the first rows if it predicts."""
    rows = FRAME[:3]
    match result:
        case jr.CrossValidation():
            return {"mean": result.mean} | answers(result.best_1se)
        case jr.Tuned():
            return {"lam": result.model.lam} | answers(result.fit)
        case jr.GAMFit() if result.given.has_intercept:
            return {"predict": result.predict(rows), "terms": result.terms(rows), "se": result.terms_se(rows)}
        case jr.SurvivalFit():
            return {"predict": result.predict(rows), "survival": result.survival(rows, [0.25, 1.05])}
        case jr.OLSFit() | jr.GLMFit() | jr.MultinomialFit() | jr.BayesianFit():
            return {"predict": result.predict(rows), "se": result.predict_se(rows)}
        case jr.Fit() | jr.Path():
            return {"predict": result.predict(rows)}
        case jr.Anova():
            return {"p_value": result.p_value}
        case jr.BiasVariance():
            return {"mse": result.mse}
        case jr.Minimum():
            return {"x": result.x}
    return {"columns": result(rows.a)}


def fields():
    return {name: sorted(field_names(cls)) for name, cls in CLASSES.items()}


def write_table(name, table):
    """A line for each entry, so that a change is easy to review."""
    lines = [f"{json.dumps(key)}: {json.dumps(value, default=lambda a: a.tolist())}" for key, value in table.items()]
    (FOLDER / name).write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    made = results()
    for name, result in made.items():
        jr.save(result, FOLDER / f"{name}.jaxreg")
    write_table("answers.json", {name: answers(result) for name, result in made.items()})
    write_table("fields.json", fields())
