"""Frames, formulas, labels and splits as people hold them."""

import copy
import datetime
import decimal
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from helpers import close, problem

import jaxreg as jr

X, y = problem(p=4)
COLUMNS = dict(zip("abcd", X.T))
LIBRARIES = pytest.mark.parametrize("library", [pd, pl], ids=["pandas", "polars"])
CONVERSIONS = {
    "pandas": lambda frame: frame,
    "nullable": lambda frame: frame.convert_dtypes(),
    "pandas on arrow": lambda frame: pa.table(frame).to_pandas(types_mapper=pd.ArrowDtype),
    "polars": pl.from_pandas,
    "arrow": pa.table,
}
EACH_KIND = pytest.mark.parametrize("convert", CONVERSIONS.values(), ids=CONVERSIONS)


def values(formula, frame):
    return np.asarray(jr.design(formula, frame).X).T.tolist()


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


@EACH_KIND
def test_every_kind_of_frame_gives_the_fit_of_its_numbers(convert):
    frame = pd.DataFrame({"x": X[:, 0], "flag": X[:, 1] > X[0, 1], "count": np.int8(9 * X[:, 2]), "n": np.arange(60)})
    fit = jr.fit(jr.OLS(), convert(frame), y)
    close(fit.coef, jr.fit(jr.OLS(), frame.to_numpy(float), y).coef, 1e-12)
    close(fit.predict(convert(frame.iloc[:, ::-1].assign(note="a"))), fit.predict(frame), 1e-12)
    with pytest.raises(ValueError, match=r"row 7, column 3 \('n'\)"):
        jr.fit(jr.OLS(), convert(frame.assign(n=frame.n.astype("Int64").mask(frame.n == 7))), y)


@EACH_KIND
def test_every_kind_of_frame_gives_one_design(convert):
    frame = pd.DataFrame(
        {
            "age": np.int8([20, 100, 120]),
            "money": [decimal.Decimal(text) for text in ("1.5", "2.5", "4.0")],
            "site": ["20", "05", "10"],
            "day": pd.to_datetime(["1970-01-02", "1970-01-03 12:00", "1970-02-01"], format="ISO8601"),
            "wait": pd.to_timedelta([12, 24, 48], "h").as_unit("ms"),
        }
    )
    expected = [[1.5, 2.5, 4], [0, 0, 1], [1, 0, 0], [1, 2.5, 31], [0.5, 1, 2], [401, 10_001, 14_401], [0, 0, 1]]
    assert values("money + site + day + wait + I(1 + age^2) + C(day.dt.month)", convert(frame)) == expected


@pytest.mark.parametrize("unit", ["s", "ms", "us", "ns"])
def test_dates_mean_the_same_at_any_resolution(unit):
    days = pd.Series(pd.date_range("2021-03-01", periods=12).as_unit(unit))
    made = jr.design("day", {"day": [day.date() for day in days]})
    for same in (days, days.dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo")):
        close(made.transform({"day": same}), 18_687 + np.arange(12)[:, None], 0)
        for gap in (2, datetime.timedelta(2)):
            close(jr.folds.walk_forward(same, 2, gap).train, jr.folds.walk_forward(np.arange(12), 2, 2).train)
    with pytest.raises(ValueError, match=r"'day' has a missing.*row 3"):
        jr.design("ns(day, df=2)", {"day": days.mask(days.index == 3)})
    with pytest.raises(TypeError, match="'day' holds numbers"):
        made.transform({"day": days.astype("int64")})


def test_truth_values_count_and_combine_as_in_r():
    frame = {"a": [True, True, False], "b": [True, False, False], "x": [1, 2, 3]}
    expected = [[2, 1, 0], [0, 1, 0], [0, 1, 2]]
    assert values("I(a + b) + I(a & ~b) + I((x > 1) + (x > 2))", frame) == expected


@pytest.mark.parametrize("trained", [pd.Categorical([1, 2, 3]), ["1", "2", "X"], ["01", "02", "03"]], ids=str)
def test_a_factor_keeps_its_coding_whatever_its_levels_arrive_as(trained):
    made = jr.design("g", {"g": trained})
    for new in ([2, 1], [2.0, 1.0], pl.Series([2, 1]).to_numpy(), list(trained)[1::-1]):
        assert made.transform({"g": new}).tolist() == [[1, 0], [0, 0]]
    with pytest.raises(ValueError, match=r"'g' has a level that the design never saw: 7 at row 1"):
        made.transform({"g": [1, 7]})


def test_declared_levels_keep_their_order_and_unused_ones_go():
    levels, seen = ["none", "low", "high"], ["high", "low", "high"]
    declared = pd.DataFrame({"g": pd.Categorical(seen, levels)})
    for frame in (declared, pa.table(declared), pl.DataFrame({"g": seen}, {"g": pl.Enum(levels)})):
        assert jr.design("g", frame).names == ["g[T.high]"]
    made = jr.design("C(n) + C(g, spans_intercept=False)", declared.assign(n=[5, 6, 6]))
    assert made.names[0] == "C(n)[T.6]" and made.transform({"n": ["6"], "g": ["low"]}).tolist() == [[1, 1, 0]]


SUSPECT_TEXT = {
    "'1,000'": [f"{1000 + 37 * i:,}" for i in range(40)],
    "'#DIV/0!'": ["#DIV/0!", *range(39)],
    r"'\?'": ["?", *(str(20 + i % 10) for i in range(39))],
    "'id0'": [f"id{i}" for i in range(40)],
    "'North' and 'north '": ["North", "north "] * 20,
}


@pytest.mark.parametrize("sample", SUSPECT_TEXT)
def test_suspect_text_is_refused_unless_it_is_declared_or_left_out(sample):
    frame = pd.DataFrame({"t": SUSPECT_TEXT[sample], "x": np.arange(40), "y": 1.0})
    with pytest.raises(ValueError, match=f"column 't'.*{sample}"):
        jr.design("y ~ .", frame)
    assert jr.design("y ~ . - t", frame).names == ["x"]
    assert values("C(t)", frame) == values("t", frame.astype({"t": str}).astype({"t": "category"}))


def test_a_dot_is_every_column_that_the_response_does_not_use():
    labels = [0, 1, "Intercept", "C", "log", "a b", "leaf.area", "n"]
    frame = pd.DataFrame(np.arange(1.0, 25).reshape(3, 8), columns=labels)
    for response in ("log(leaf.area / n)", "log(`leaf.area`) - log(Q('n'))"):
        made = jr.design(f"{response} ~ .", frame)
        assert made.names == list(map(str, labels[:6]))
        close(made.X, frame.iloc[:, :6], 0)
        close(made.y, np.log(frame["leaf.area"] / frame.n))
    assert jr.design("C(C) + log(`1`):log", frame).names == ["C(C)[T.12]", "C(C)[T.20]", "log(1):log"]


REFUSED_FORMULAS = {
    "y ~ x - 1": "intercept=False",
    "y ~ 0 + x": "intercept=False",
    "y ~ x + offset(x)": "offset=",
    "y ~ x | x": "one set of predictors",
    "y ~ log(x)": r"term log\(x\) is missing or infinite: first at row 1",
    "y ~ I(gap > 0)": "'gap' has a missing or infinite value: first at row 2",
    "y ~ I(y & x > 1)": "brackets",
    "y ~ nowhere": "nowhere",
    "y ~ x +": "cannot be read",
}


@pytest.mark.parametrize("formula", REFUSED_FORMULAS)
def test_a_formula_that_cannot_be_honoured_is_refused(formula):
    with pytest.raises(ValueError, match=REFUSED_FORMULAS[formula]):
        jr.design(formula, {"y": [1, 2, 3], "x": [1, 0, 2], "gap": [1, 2, np.inf]})


def test_repeated_names_are_refused():
    twice = pd.DataFrame(X, columns=list("aabc"))
    fit = jr.fit(jr.OLS(), twice.iloc[:, 1:], y)
    for call in (lambda: jr.fit(jr.OLS(), twice, y), lambda: fit.predict(twice), lambda: jr.design("b", twice)):
        with pytest.raises(ValueError, match="more than one column named 'a'"):
            call()


def test_a_design_keeps_its_names_when_it_is_copied_or_pickled():
    made = jr.design("a ~ b + poly(c, 2) + I(d^2)", COLUMNS)
    for other in (pickle.loads(pickle.dumps(made)), copy.deepcopy(made)):
        assert other.X.columns == ("b", "poly(c, 2)[1]", "poly(c, 2)[2]", "I(d^2)")
        close(other.transform(COLUMNS), made.X, 0)
    assert type(made.y.mean()) is np.float64


def test_the_index_is_checked_wherever_rows_are_paired():
    frame = pd.DataFrame(COLUMNS | {"event": y > 1})
    other, plain, cox = frame[::-1], frame[["a"]], jr.Ridge(0.1, family="cox")
    makers = (jr.folds.stratified, jr.folds.grouped, jr.folds.walk_forward)
    calls = [
        lambda: jr.Survival(frame.a, other.event),
        lambda: jr.fit(cox, plain[:30], jr.Survival(other.a, other.event)[:30]),
        lambda: jr.fit(jr.OLS(), jr.design("a", other).X, frame.b),
        lambda: jr.fit(jr.OLS(), plain, jr.design("b ~ a", other).y),
        lambda: jr.fit(jr.Ridge(0.1, family="binomial"), plain, jr.design("C( event ) ~ a", other).y),
        lambda: jr.fit(jr.OLS(), X, frame.b, weights=other.b**2),
        lambda: jr.design("I(a * z)", frame, context={"z": other.b}),
        *(lambda make=make: jr.cv_loss(jr.OLS(), plain, y, folds=make(other.b, 3)) for make in makers),
    ]
    for call in calls:
        with pytest.raises(ValueError, match="different index"):
            call()


def test_an_ordered_response_keeps_its_order_in_any_container():
    model, order = jr.Ridge(0.1, family="binomial"), ["low", "high"]
    words, expected = np.array(order)[1 * (y > 1)], jr.fit(model, X, y > 1)
    frame = pd.DataFrame({"risk": pd.Categorical(words, order), "x": y})
    enum = pl.Series(words, dtype=pl.Enum(order))
    for labels in (frame.risk, frame[["risk"]], enum, pa.table(frame)["risk"], jr.design("risk ~ x", frame).y):
        fit = jr.fit(model, X, labels)
        close(fit.coef, expected.coef)
        assert fit.classes == ("low", "high") and "chance of 'high'" in repr(fit)
    close(jr.fit(model, X, words[:, None]).coef, -expected.coef)
    with pytest.raises(ValueError, match=r"missing.*row 4"):
        jr.fit(model, X, frame.risk.mask(frame.index == 4))


def test_survival_times_may_be_durations():
    model, hours = jr.Ridge(0.1, family="cox"), np.ceil(99 * np.exp(-y / 2))
    timed, plain = (jr.fit(model, X, jr.Survival(time, y < 3)) for time in (pd.to_timedelta(hours, "h"), hours / 24))
    close(timed.survival(X, [datetime.timedelta(hours=36.5)]), plain.survival(X, [36.5 / 24]))
    with pytest.raises(TypeError, match="plain numbers"):
        plain.survival(X, [datetime.timedelta(2)])


def test_splits_may_be_any_iterable():
    labels = np.arange(60) % 3
    pairs = [(np.flatnonzero(labels != k), labels == k) for k in range(3)]
    for folds in (iter(pairs), tuple(pairs), dict(enumerate(pairs)).values(), iter(labels), labels[:, None]):
        close(jr.cv_loss(jr.OLS(), X, y, folds=folds), jr.cv_loss(jr.OLS(), X, y, folds=labels))
    with pytest.raises(ValueError, match="positions from 0 to 59"):
        jr.cv_loss(jr.OLS(), X, y, folds=[([0, 1], [60])])


def test_time_runs_in_its_declared_order_and_not_that_of_its_text():
    months = ["Jan", "Feb", "Mar"]
    assert jr.folds.walk_forward(pd.Categorical(months, months, True), 2).test.argmax(1).tolist() == [1, 2]
    for text in (["9/1/2020", "10/1/2020", "11/1/2020"], ["20161231", "20170101", "20170102"], pd.Categorical(months)):
        with pytest.raises(TypeError, match="convert it to dates"):
            jr.folds.walk_forward(text, 2)
    for time in (["2020-01-01", "2020-01-11", "2020-01-21"], pd.Categorical([1, 11, 21])):
        assert jr.folds.walk_forward(time, 1, gap=10).train.tolist() == [[True, False, False]]


def test_a_list_of_labels_with_a_gap_is_refused():
    with pytest.raises(ValueError, match="missing label: first at position 1"):
        jr.folds.grouped(["a", np.nan, "b"], 2)


@EACH_KIND
def test_the_fields_of_a_date_are_in_its_own_time_zone(convert):
    frame = pd.DataFrame({"at": pd.to_datetime(["2021-03-01 02:00"]).tz_localize("Asia/Tokyo")})
    assert values("I(at.dt.hour)", convert(frame)) == [[2]]


def test_a_term_that_summarises_its_rows_is_not_applied_to_new_ones():
    assert jr.design("center(x)", {"x": [1, 3]}).transform({"x": [5]}).tolist() == [[3]]
    with pytest.raises(ValueError, match="summarise the new rows"):
        jr.design("I(x - x.mean())", {"x": [1, 3]}).transform({"x": [5]})
