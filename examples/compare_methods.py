"""Six linear methods by 10-fold CV and the one-standard-error rule.

With no arguments it uses the diabetes data of Efron, Hastie, Johnstone and Tibshirani (2004), which
scikit-learn ships. Otherwise: compare_methods.py FILE.csv RESPONSE_COLUMN.
"""

import sys

import pandas as pd

import jaxreg as jr

if len(sys.argv) > 1:
    frame, response = pd.read_csv(sys.argv[1]), sys.argv[2]
else:
    from sklearn.datasets import load_diabetes

    frame, response = load_diabetes(as_frame=True, scaled=False).frame, "target"
data = jr.design(f"`{response}` ~ .", frame)

table = {}
for model in (jr.OLS(), jr.BestSubset(), jr.Ridge(), jr.Lasso(), jr.PCR(), jr.PLS()):
    cv = jr.cross_validate(model, data.X, data.y)
    fit, chosen = cv.best_1se, cv.index_1se
    table[type(model).__name__] = [fit.intercept, *fit.coef, fit.df, cv.mean[chosen], cv.se[chosen]]
print(pd.DataFrame(table, ["(Intercept)", *data.names, "df", "CV error", "its se"]).round(2))
