import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from helpers import close, problem
from sklearn import feature_selection, linear_model, model_selection, pipeline, preprocessing
from sklearn.utils.estimator_checks import parametrize_with_checks

import jaxreg as jr
from jaxreg.sklearn import Classifier, Regressor

X, y = problem(p=4)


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
        linear_model.LogisticRegression(alpha=6, tol=1e-12).fit(X, y > 1).predict_proba(X),
    )


def test_the_classifier_stratifies_and_hands_a_splitter_its_labels_and_groups():
    labels, groups = np.array(list("abc"))[np.argsort(np.argsort(y)) // 20], np.arange(60) // 3
    for cv, given in ((model_selection.StratifiedKFold(3), None), (model_selection.StratifiedGroupKFold(3), groups)):
        fitted = Classifier(jr.Ridge(), cv=cv, grid=[0.1]).fit(X, labels, groups=given)
        by_hand = Classifier(jr.Ridge(), cv=list(cv.split(X, labels, given)), grid=[0.1]).fit(X, labels)
        close(fitted.cv_.fold_loss, by_hand.cv_.fold_loss, 0)
    rare = y > np.sort(y)[-4]
    assert np.isfinite(Classifier(jr.Ridge(), cv=3, grid=[0.1], loss="auc").fit(X, rare).cv_.fold_loss).all()


def test_the_classifier_is_multinomial_and_survives_a_class_that_a_fold_lacks():
    labels = np.append(3, np.argsort(np.argsort(y[1:])) // 20)
    fitted = Classifier(jr.Ridge(standardize=False), cv=3, grid=[0.1]).fit(X, labels)
    assert np.isfinite(fitted.cv_.fold_loss).all()
    close(fitted.predict_proba(X), linear_model.LogisticRegression(alpha=6, tol=1e-12).fit(X, labels).predict_proba(X))


def test_the_regressor_takes_groups_and_an_offset():
    groups, offset = np.arange(60) % 3, X[:, 0] ** 2
    fitted = Regressor(jr.Ridge(), cv=model_selection.LeaveOneGroupOut()).fit(X, y, groups=groups, offset=offset)
    best = jr.cross_validate(jr.Ridge(), X, y, folds=groups, offset=offset).best
    close(fitted.predict(X, offset), best.predict(X, offset=offset))
    close(fitted.score(X, y, offset=offset), 1 - np.mean((y - best.predict(X, offset=offset)) ** 2) / y.var())
    with pytest.raises(ValueError, match="groups needs cv"):
        Regressor().fit(X, y, groups=groups)


def test_the_regressor_takes_a_survival_response_and_scores_its_concordance():
    model, time, event = jr.Ridge(0.1, family="cox"), np.exp(-y), np.arange(60) % 4 > 0
    risk, pairs = jr.fit(model, X, jr.Survival(time, event)).predict(X), event[:, None] & (time[:, None] < time)
    records = np.rec.fromarrays([event, time], names="dead,days")
    for response in (jr.Survival(time, event), records, pd.DataFrame({"time": time, "status": 1 * event})):
        close(Regressor(model).fit(X, response).score(X, response), (risk[:, None] > risk)[pairs].mean())
    assert model_selection.cross_val_score(Regressor(model), X, jr.Survival(time, event), cv=2).min() > 0.6


def test_select_from_model_keeps_what_the_lasso_keeps():
    selector = feature_selection.SelectFromModel(Regressor(jr.Lasso(0.1))).fit(X, X @ [20, 1, 0, 1])
    assert selector.get_support().tolist() == [True, True, False, True]


@parametrize_with_checks([Regressor(), Classifier()])
def test_scikit_learn_conventions(estimator, check):
    check(estimator)


def test_a_missing_extra_names_its_install_command():
    code = "import sys, jaxreg; sys.modules['formulaic'] = None; jaxreg.design('y ~ a', {'y': [1], 'a': [2]})"
    assert (
        "pip install formulaic" in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    )
