"""Formulas in the verbs, against columns made by hand and against what R makes of them."""

import copy
import datetime
import decimal
import json
import pickle

import jax
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from helpers import close, problem, weights

import jaxreg as jr
from jaxreg.engine.arguments import Arguments
from jaxreg.formula import from_record
from jaxreg.formula.call import resolve

X, y = problem(p=3)
ROW, W = np.arange(60), weights(60)
FRAME = pd.DataFrame({"y": y, "a": X[:, 0], "b": np.exp(X[:, 1]), "g": list("uvw") * 20, "h": list("pq") * 30})
COLUMNS = np.c_[FRAME.a, np.log(FRAME.b), FRAME.g == "v", FRAME.g == "w"]
FORMULA = "y ~ a + log(b) + g"
COX, BINOMIAL = jr.Lasso(0.1, family="cox"), jr.Lasso(0.1, family="binomial")


def resolved(formula, frame=FRAME, model=None, weights=None, offset=None, folds=None, context=None):
    """What a verb hands to the engine. Looking at that compiles nothing."""
    arguments = Arguments(formula, frame, weights, offset, None, None, None, None, folds=folds)
    return resolve(model or jr.OLS(), arguments, context)


def least_squares(columns, y, w=1.0):
    root = np.sqrt(w * np.ones(len(y)))
    return np.linalg.lstsq(np.c_[np.ones(len(y)), columns] * root[:, None], y * root)[0]


@pytest.mark.parametrize(
    "convert", [pd.DataFrame, pl.from_pandas, pa.table, dict], ids=["pandas", "polars", "arrow", "dict"]
)
def test_a_fit_takes_any_frame_with_named_weights_and_offsets(convert):
    frame = FRAME.assign(w=W, e=X[:, 2], f=ROW)
    fit = jr.fit(jr.OLS(), "y ~ . - h - b + log(b) + offset(f / 9)", convert(frame), weights="w", offset="e")
    columns, offset = COLUMNS[:, [0, 2, 3, 1]], X[:, 2] + ROW / 9
    expected = least_squares(columns, y - offset, W)
    close(np.r_[fit.intercept, fit.coef], expected)
    new = convert(frame[["g", "b", "a", "e", "f"]][:2])
    close(pickle.loads(pickle.dumps(fit)).predict(new), (expected[0] + columns @ expected[1:] + offset)[:2])
    assert fit.metadata.formula.variables == ("a", "g", "b")


def test_offsets_add_up_and_only_an_array_is_needed_again():
    fit = jr.fit(jr.OLS(), f"{FORMULA} + offset(a) + offset(2 * b)", FRAME, offset=W, weights=W)
    close(fit.coef, least_squares(COLUMNS, y - FRAME.a - 2 * FRAME.b - W, W)[1:])
    with pytest.raises(ValueError, match="pass offset="):
        fit.predict(FRAME)


def test_an_offset_in_the_frame_is_never_counted_twice():
    fit = jr.fit(jr.OLS(), FORMULA, FRAME, offset="b", weights=W)
    with pytest.raises(ValueError, match="count it twice"):
        fit.residuals(FRAME, offset="b")


def test_the_training_frame_can_be_given_again_with_its_incomplete_deleted_rows():
    frame = FRAME.assign(w=W * (ROW > 0), a=FRAME.a.where(ROW > 0), g=FRAME.g.where(ROW > 0, "other"))
    fit = jr.fit(jr.OLS(), FORMULA, frame, weights="w", offset="b")
    residuals = fit.residuals(frame, weights="w")
    close(residuals[1:], y[1:] - fit.predict(frame[1:]))
    close(np.nansum(fit.influence(frame, weights="w").leverage), 5)
    assert np.isnan(residuals[0])


def test_clusters_may_name_a_column():
    call = resolved("y ~ . - b", model=jr.OLS(clusters="g"))
    assert call.model.clusters.tolist() == (ROW % 3).tolist() and call.arguments.X.columns == ("a", "h[T.q]")


def test_every_verb_gives_what_it_gives_for_the_columns():
    frame, model = FRAME.assign(fold=list("xyz") * 10 + list("zzy") * 10), jr.Ridge(0.1)
    labels = frame.fold.to_numpy()
    close(jr.cv_loss(model, FORMULA, frame, folds="fold"), jr.cv_loss(model, COLUMNS, y, folds=labels), 0)
    close(jr.path(model, FORMULA, frame).predict(frame), jr.path(model, COLUMNS, y).predict(COLUMNS), 0)
    named, plain = (
        jr.cross_validate(model, FORMULA, frame, folds="fold"),
        jr.cross_validate(model, COLUMNS, y, folds=labels),
    )
    for part in ("best", "best_1se", "path"):
        close(getattr(named, part).predict(frame), getattr(plain, part).predict(COLUMNS), 0)
    tuned = jr.tune(model, FORMULA, frame, folds="fold", max_updates=2)
    close(tuned.fit.predict(frame), jr.fit(tuned.model, COLUMNS, y).predict(COLUMNS))


def test_a_formula_is_evaluated_while_tracing():
    def loss(X, y):
        return jax.make_jaxpr(jax.grad(lambda lam, w: jr.cv_loss(jr.Ridge(lam), X, y, weights=w), (0, 1)))(0.1, W)

    traced, plain = loss("y ~ ns(a, df=3)", FRAME), loss(jr.basis.natural_spline(FRAME.a, df=3)(FRAME.a), y)
    assert str(traced) == str(plain)
    for own, expected in zip(traced.consts, plain.consts, strict=True):
        np.testing.assert_array_equal(own, expected)


# The columns of R's model.matrix, in its order.
R_COLUMNS = {
    "a:b + g + a": "g[T.v] g[T.w] a a:b",
    "g + h - 1": "g[u] g[v] g[w] h[T.q]",
    "0 + a + factor(h)": "a factor(h)[p] factor(h)[q]",
    "h + g:h": "h[T.q] h[p]:g[T.v] h[q]:g[T.v] h[p]:g[T.w] h[q]:g[T.w]",
    "g * h": "g[T.v] g[T.w] h[T.q] g[T.v]:h[T.q] g[T.w]:h[T.q]",
    "a:h": "a:h[p] a:h[q]",
    "(a + b + h)^2": "a b h[T.q] a:b a:h[T.q] b:h[T.q]",
    "1": "",
}


@pytest.mark.parametrize("terms", R_COLUMNS)
def test_columns_are_coded_and_ordered_as_in_r(terms):
    def column(part):
        name, _, level = part.replace("factor(h)", "h").partition("[")
        return FRAME[name] == level[-2] if level else FRAME[name]

    call, names = resolved(f"y ~ {terms}"), R_COLUMNS[terms].split()
    assert list(call.arguments.X.columns) == names and call.arguments.X.shape == (60, len(names))
    assert call.model.intercept == (terms[0] != "0" and "- 1" not in terms)
    for values, name in zip(call.arguments.X.T, names):
        close(values, np.prod([column(part) for part in name.split(":")], 0), 0)


def test_the_model_decides_the_coding_too():
    assert resolved("y ~ h", model=jr.OLS(intercept=False)).arguments.X.columns == ("h[p]", "h[q]")
    assert resolved("Surv(b, a > 0) ~ h - 1", model=COX).arguments.X.columns == ("h[T.q]",)
    assert resolved("y ~ g + a", model=jr.GroupLasso(0.1)).model.groups == (0, 0, 1)
    close(jr.fit(jr.OLS(), "y ~ 1", FRAME).predict(FRAME[:2]), [y.mean()] * 2)


def test_a_step_is_named_by_its_interval_and_contrasts_are_kept():
    frame = {"age": [18, 30, 40, 50, 80], "g": list("uvwuv")}
    made = jr.design("cut(age, 4) + C(g, contr.sum) + C(g, levels=['w', 'u', 'v']):age", frame)
    assert made.names[:3] == [f"cut(age, 4){interval}" for interval in ("(33.5,49]", "(49,64.5]", "(64.5,80.1]")]
    assert made.transform({"age": [49], "g": ["w"]}).tolist() == [[1, 0, 0, -1, -1, 49, 0, 0]]


def test_a_deleted_row_may_be_missing_and_teaches_nothing():
    formula = "y ~ ns(a, df=3) + g + scale(b) + I(z) + offset(log(b))"
    junk = pd.DataFrame({"a": [1e3, np.nan], "b": [-1, 5], "g": ["a", None], "w": 0.0})
    frame = pd.concat([junk, FRAME.assign(w=W, fold=ROW % 3)], ignore_index=True)
    padded = resolved(formula, frame, weights="w", folds="fold", context={"z": np.r_[np.nan, 9, W]}).arguments
    plain = resolved(formula, weights=W, folds=ROW % 3, context={"z": W}).arguments
    for name in ("X", "y", "offset", "weights", "folds"):
        close(getattr(padded, name)[2:], getattr(plain, name), 0)
    unused = jr.Folds([np.arange(62) > 30], [np.isin(np.arange(62), range(2, 30))])
    assert resolved("y ~ g", frame, folds=unused).arguments.X.columns == ("g[T.v]", "g[T.w]")
    with pytest.raises(ValueError, match=r"'a' has a missing.*row 1"):
        resolved("b ~ a", frame, weights=np.arange(62))


def test_counts_become_shares_and_trials():
    frame = {"won": [1, 0, 3], "n": [4, 0, 3], "g": ["a", None, "b"]}
    call = resolved("cbind(won, n - won) ~ .", frame, BINOMIAL, weights=[2, 1, 1])
    assert call.arguments.y[::2].tolist() == [0.25, 1] and call.arguments.weights.tolist() == [8, 0, 3]
    assert [part.tolist() for part in call.formula.response(frame)] == [[0.25, 0, 1], [4, 0, 3]]
    assert resolved("cbind(won, n - won) ~ 1", frame).arguments.y.tolist() == [[1, 3], [0, 0], [3, 0]]


def test_survival_responses():
    day = pd.to_datetime(["2020-01-01", "2020-01-02", "2020-01-05"])
    frame = pd.DataFrame(
        {"t0": [0, 1, 2], "t": [3, 4, 5], "status": [1, 2, 2], "g": list("aba"), "k": [7, 7, 9], "x": 1}
    )
    for event in ("status", "status == 2", "event=status - 1"):
        call = resolved(f"Surv(t0, t, {event}) ~ . + strata(g, k)", frame, COX)
        own = call.arguments.y
        assert (own.start.tolist(), own.time.tolist(), own.event.tolist()) == ([0, 1, 2], [3, 4, 5], [0, 1, 1])
        assert own.levels == ("g=a, k=7", "g=a, k=9", "g=b, k=7") and call.arguments.X.columns == ("x",)
        assert call.formula.response(frame[:1])[0].event.tolist() == [0]
    timed = frame.assign(begin=day[0], end=day, wait=day - day[0])
    for time in ("wait", "end - begin"):
        call = resolved(f"Surv({time}, status) ~ x + strata(k)", timed, COX)
        assert call.arguments.y.in_days and call.arguments.y.time.tolist() == [0, 1, 4]
        assert call.formula.strata({"k": ["9"]}).tolist() == [9]
    with pytest.raises(TypeError, match="holds dates"):
        resolved("Surv(end, status) ~ x", timed, COX)


def test_what_is_learned_does_not_grow_with_the_rows():
    def learned(copies):
        frame = pd.concat([FRAME] * copies, ignore_index=True).rename(index=str)
        frame["id"] = "row " + frame.index
        context = {"z": np.ones(len(frame)), "unused": frame, "k": 2}
        return resolved("y ~ ns(a, df=3) + g + I(k * z) + I(id == 'row 3')", frame, context=context).formula

    assert len(pickle.dumps(learned(1))) == len(pickle.dumps(learned(2)))
    with pytest.raises(ValueError, match="'z' had an entry for each row"):
        learned(1).predictors(FRAME.assign(id="row 3"))


REFUSED = {
    "no response": ("~ a", {}),
    'for family="cox"': ("Surv(b, a > 0) ~ g", {}),
    "must have Surv": ("y ~ a", {"model": COX}),
    "needs Surv": ("y ~ a + strata(g)", {}),
    "term of its own": ("Surv(b, a > 0) ~ a:strata(g)", {"model": COX}),
    r"write Surv\(time, event\)": ("Surv(b) ~ a", {"model": COX}),
    "must hold 0 and 1": ("Surv(b, a) ~ g", {"model": COX}),
    "status == 'dead'": ("Surv(b, h) ~ g", {"model": COX}),
    "negative count": ("cbind(b, -b) ~ a", {"model": BINOMIAL}),
    "Loess cannot do without": ("y ~ a - 1", {"model": jr.Loess()}),
    "'a-b', which is not a column": ("y ~ `a-b`", {}),
    "subtracts an offset": ("y ~ a - offset(b)", {}),
    "an offset must be one number": ("y ~ a + offset(g)", {}),
    "weights names the column 'w'": ("y ~ a", {"weights": "w"}),
    "may mean leave-one-out": ("y ~ a", {"frame": FRAME.assign(loo=1), "folds": "loo"}),
    "different index": ("y ~ a", {"weights": FRAME.b[::-1]}),
    "at least one row": ("y ~ a", {"weights": 0 * W}),
    "needs a frame": ("y ~ a", {"frame": y}),
    "needs a formula": (X, {"frame": y, "weights": "w"}),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_mismatch_is_refused(message):
    with pytest.raises((ValueError, TypeError), match=message):
        resolved(REFUSED[message][0], **REFUSED[message][1])


def reloaded(learned, context=None):
    return from_record(json.loads(json.dumps(learned.to_record(), allow_nan=False)), context or {})


def test_a_record_gives_the_same_columns():
    days = pd.Series(pd.to_datetime("2021-01-30") + pd.to_timedelta(ROW % 3, "D"))
    odd = {"a b": W, "class": ROW % 2 == 0, "a`b": ROW % 3 / 7, "day": days, "wait": days - days[0]}
    frame = FRAME.assign(**odd, zoned=days.dt.tz_localize("Asia/Tokyo").astype("category"))
    frame["band"], frame["date"] = pd.cut(ROW, [-np.inf, 30, np.inf]), pd.Categorical(days.dt.date)
    frame["price"] = pd.Categorical([decimal.Decimal("0.1"), decimal.Decimal(2)] * 30)
    frame["opens"] = [datetime.time(8), datetime.time(9)] * 30
    formula = (
        "Surv(b, 1 + (a > -3)) ~ ns(a, knots=knots) + bs(b, df=5):h + poly(a, 2) + poly(b, 2, raw=True) + band + date"
        " + cut(a, [-np.inf, -3, np.inf]) + scale(log(`a b`)) + C(class) + factor(Q('a`b')) + C(day) + C(wait) + zoned"
        " + price + opens + I(k * day.dt.month^2) + own(a, pair) + C(g, contr.helmert) + np.sin(np.pi * a)"
        " + I((g == 'u') & ~(a > 1)) + offset(sqrt(b)) + strata(g, h)"
    )
    functions = {"own": lambda x, pair: x * pair[0]}
    context = functions | {"knots": np.quantile(FRAME.a, [0.3, 0.6]), "k": 0.1, "pair": [1 / 3, 2], "np": np}
    call = resolved(formula, frame, COX, context=context)
    loaded = reloaded(call.formula, functions)
    assert loaded.predictors(frame).columns == call.arguments.X.columns and loaded.text == formula
    np.testing.assert_array_equal(loaded.predictors(frame), call.arguments.X)
    np.testing.assert_array_equal(loaded.offset(frame), call.arguments.offset)
    jax.tree.map(np.testing.assert_array_equal, loaded.response(frame)[0], call.arguments.y)
    assert loaded.to_record() == call.formula.to_record()
    with pytest.raises(ValueError, match=r"'own'.*context="):
        reloaded(call.formula)


def stored(text, transforms=(), levels=None, width=1):
    column = (
        {"name": "g", "kind": "factor", "levels": levels} if levels else {"name": "x", "kind": "number", "levels": []}
    )
    return {"text": text, "columns": [column], "transforms": list(transforms), "levels": levels, "width": width}


# Files hold this layout, so it must never be edited to make a test pass.
VERSION_1 = {
    "version": 1,
    "text": "x ~ g:bs(x, df=1, degree=1) + scale(x) + offset(k * log(x))",
    "response": {"kind": "values", "expressions": [0], "censored": 0},
    "terms": [
        {"name": "scale(x)", "labels": ["scale(x)"], "parts": [{"expression": 1, "coding": "numbers"}]},
        {
            "name": "g:bs(x, df=1, degree=1)",
            "labels": ["g[u]:bs(x, df=1, degree=1)[1]", "g[v]:bs(x, df=1, degree=1)[1]"],
            "parts": [{"expression": 2, "coding": "dummies"}, {"expression": 3, "coding": "numbers"}],
        },
    ],
    "offsets": [4],
    "strata": [],
    "expressions": [
        stored("x"),
        stored("scale(x)", [{"kind": "scaling", "centre": 3.0, "scale": 2.0}]),
        stored("g", levels=["u", "v"], width=2),
        stored("bs(x)", [{"kind": "bspline", "degree": 1, "edges": [1.0, 5.0]}]),
        stored("k * log(x)"),
    ],
    "constants": {"k": 2},
    "supplied": [],
}


def test_the_first_layout_is_written_and_read():
    learned = resolved(VERSION_1["text"], {"x": [1, 3, 5], "g": list("uvu")}, context={"k": 2}).formula
    assert learned.to_record() == VERSION_1
    loaded, new = from_record(VERSION_1, {}), {"x": [4], "g": ["v"]}
    assert loaded.predictors(new).tolist() == [[0.5, 0, 0.75]] and loaded.offset(new) == 2 * np.log(4)


NOT_STORED = [
    "print(1) or x", "len(x) * x", "x.abs()", "x.T", "x[::1]", "(lambda v: v)(x)", "np.cumsum(x)",
    "np.add.accumulate(x)", "[v for v in x]", "log(*[x])", "log(x, **{})", "(v := x)", "x if True else x",
    "x * (f'{1}' == '1')",
]  # fmt: skip


@pytest.mark.parametrize("text", NOT_STORED)
def test_other_code_is_neither_saved_nor_loaded(text):
    record = copy.deepcopy(VERSION_1)
    record["expressions"][0]["text"] = text
    with pytest.raises(ValueError, match=r"cannot be loaded.*may use only"):
        from_record(record, {"len": len})
    with pytest.raises(ValueError, match=r"cannot be saved.*may use only"):
        resolved(f"I({text}) ~ 1", {"x": [1, 2]}).formula.to_record()


def test_a_damaged_record_is_refused():
    def damaged(node):
        """Each field left out, and each value replaced by one of a wrong type."""
        yield {"float": []}
        for key in node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
            if isinstance(node, dict):
                yield {name: value for name, value in node.items() if name != key}
            for value in damaged(node[key]):
                yield node | {key: value} if isinstance(node, dict) else [*node[:key], value, *node[key + 1 :]]

    for record in (*damaged(VERSION_1), VERSION_1 | {"version": 2}, VERSION_1 | {"offsets": [-1]}):
        with pytest.raises(ValueError, match="cannot be loaded"):
            from_record(record, {})
