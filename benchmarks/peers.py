"""The Python peers. Each function returns the calls to time, one for each setting worth trying."""

from functools import partial

import numpy as np


def _threads(count, call):
    from threadpoolctl import threadpool_limits

    def limited():
        with threadpool_limits(count):
            return call()

    return limited


def _splits(data):
    from sklearn.model_selection import PredefinedSplit

    return PredefinedSplit(data["fold"])


def sklearn_sweep(data):
    from sklearn.linear_model import LassoCV, lasso_path

    X, y, grid = data["X"], data["y"], data["grid"]

    def answer():
        """LassoCV keeps no path, so its accuracy is read from the same solver, untimed."""
        return np.column_stack([grid, np.full(len(grid), y.mean()), lasso_path(X, y - y.mean(), alphas=grid)[1].T])

    def call():
        LassoCV(alphas=grid, cv=_splits(data), n_jobs=-1).fit(X, y)
        return answer

    return [_threads(1, call)]


def adelie_sweep(data, family="gaussian", group=1):
    import adelie

    X, grid = np.asfortranarray(data["X"]), data["grid"]
    glm = getattr(adelie.glm, family)(data["y"])
    options = {"groups": np.arange(0, X.shape[1], group), "progress_bar": False}

    def answer():
        state = adelie.grpnet(X, glm, lmda_path=grid.astype(X.dtype), early_exit=False, **options)
        return np.column_stack([state.lmdas, state.intercepts, state.betas.toarray()])

    def call(threads):
        adelie.cv_grpnet(X, glm, n_folds=10, min_ratio=grid[-1] / grid[0], seed=0, n_threads=threads, **options)
        return answer

    return [partial(call, 1), partial(call, 2)]


def sklearn_ridge(data):
    """A grid search of 1,000 equal fits: a tenth of the grid is timed, and counted ten times."""
    from sklearn.linear_model import RidgeCV

    def call():
        RidgeCV(alphas=data["grid"][::10] * len(data["y"]), cv=_splits(data)).fit(data["X"], data["y"])

    call.share = 0.1
    return [call]


def sklearn_ridge_loo(data):
    from sklearn.linear_model import RidgeCV

    model = RidgeCV(alphas=data["grid"] * len(data["y"]), store_cv_results=True)
    return [lambda: model.fit(data["X"], data["y"]).cv_results_.mean(0)]


def himalaya(data):
    from himalaya.ridge import solve_ridge_cv_svd
    from himalaya.scoring import l2_neg_loss

    X, y, fold = data["X"], data["y"], data["fold"]

    def call():
        alphas = data["grid"] * np.sum(fold != 0)
        options = {
            "cv": _splits(data),
            "score_func": l2_neg_loss,
            "n_targets_batch": 500,
            "n_alphas_batch": 5,
            "fit_intercept": True,
        }
        return -solve_ridge_cv_svd(X, y, alphas=alphas, **options)[2][0]

    return [call]


def cvxpy_fused(data):
    """4 of the sweep's 1,100 fits, from a Cholesky factor that is not timed."""
    import cvxpy

    X, y = data["X"], data["y"] - data["y"].mean()
    upper = np.linalg.cholesky(X.T @ X / len(y)).T
    target, coef, lam = (
        np.linalg.solve(upper.T, X.T @ y / len(y)),
        cvxpy.Variable(X.shape[1]),
        cvxpy.Parameter(nonneg=True),
    )
    penalty = (cvxpy.norm1(coef) + cvxpy.norm1(cvxpy.diff(coef))) / 2
    problem = cvxpy.Problem(cvxpy.Minimize(cvxpy.sum_squares(upper @ coef - target) / 2 + lam * penalty))

    def solved(value, solver):
        lam.value = value
        problem.solve(solver=solver)
        return coef.value

    calls = [
        lambda solver=solver: np.array([solved(value, solver) for value in data["grid"][::33]])
        for solver in ("OSQP", "CLARABEL")
    ]
    for call in calls:
        call.share = 4 / 1100
    return calls


def sklearn_small_fit(data):
    from sklearn.linear_model import Lasso

    return [lambda: Lasso(0.05).fit(data["X"], data["y"]).coef_]


def statsmodels_ols(data):
    import statsmodels.api as sm

    X = sm.add_constant(data["X"])
    return [lambda method=method: sm.OLS(data["y"], X).fit(method=method).bse[1:] for method in ("qr", "pinv")]


def statsmodels_logistic(data):
    import statsmodels.api as sm

    X = sm.add_constant(data["X"])
    return [lambda: sm.Logit(data["y"], X).fit(disp=False).params[1:]]  # several times quicker than its GLM


def glum_logistic(data):
    """Without standard errors, which glum works out only when asked."""
    from glum import GeneralizedLinearRegressor

    return [lambda: GeneralizedLinearRegressor(family="binomial", alpha=0).fit(data["X"], data["y"]).coef_]


def glum_sweep(data, family):
    from glum import GeneralizedLinearRegressorCV, TweedieDistribution

    def call(jobs):
        model = GeneralizedLinearRegressorCV(
            family=TweedieDistribution(2 if family == "gamma" else 1.5),
            link="log",
            l1_ratio=1,
            min_alpha_ratio=1e-4,
            scale_predictors=True,
            cv=_splits(data),
            n_jobs=jobs,
        )
        return model.fit(data["X"], data["y"]).deviance_path_.mean(0).min()

    return [partial(call, 1), partial(call, 2)]


def pygam(data, family):
    """Its own search is a grid of one penalty for all the terms."""
    from pygam import LinearGAM, LogisticGAM

    def call():
        model = (LinearGAM if family == "gaussian" else LogisticGAM)(n_splines=10)
        return model.gridsearch(data["X"], data["y"], progress=False).predict_mu(data["X"])

    return [call]


def skglm_mcp(data):
    """It has no cross-validation of its own for a path, so each fold's path is solved and scored here."""
    from joblib import Parallel, delayed
    from skglm import MCPRegression

    X, y, fold = data["X"], data["y"], data["fold"]

    def solved(k):
        centred, residual = X - X[fold != k].mean(0), y - y[fold != k].mean()
        model = MCPRegression(gamma=3, fit_intercept=False)
        coef = model.path(np.asfortranarray(centred[fold != k]), residual[fold != k], data["grid"])[1]
        return coef.T, ((residual[fold == k, None] - centred[fold == k] @ coef) ** 2).sum(0)

    def call(jobs):
        return Parallel(jobs)(delayed(solved)(k) for k in [-1, *np.unique(fold)])[0][0]

    for jobs in (1, 2):  # so that Numba has compiled, in this process and in the workers
        Parallel(jobs)(delayed(MCPRegression(1.0, fit_intercept=False).fit)(np.asfortranarray(X), y) for _ in range(4))
    return [partial(call, 2)]


def sklearn_lars(data):
    from sklearn.linear_model import lars_path

    y = data["y"] - data["y"].mean()
    return [lambda: lars_path(data["X"], y, Gram="auto", method="lasso", max_iter=5000)[0][:100]]


def sklearn_lars_cv(data):
    from sklearn.linear_model import LassoLarsCV

    def call(jobs):
        LassoLarsCV(cv=_splits(data), max_iter=5000, n_jobs=jobs).fit(data["X"], data["y"])

    return [partial(call, 1), _threads(1, partial(call, -1))]


def sklearn_components(data, name):
    from sklearn.cross_decomposition import PLSRegression
    from sklearn.decomposition import PCA
    from sklearn.linear_model import LinearRegression
    from sklearn.model_selection import GridSearchCV
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    pcr = make_pipeline(StandardScaler(), PCA(svd_solver="covariance_eigh"), LinearRegression())
    model, setting = (pcr, "pca__n_components") if name == "PCR" else (PLSRegression(), "n_components")
    search = GridSearchCV(model, {setting: range(1, 51)}, cv=_splits(data), scoring="neg_mean_squared_error", n_jobs=-1)
    return [lambda: -search.fit(data["X"], data["y"]).cv_results_["mean_test_score"]]


def statsmodels_lowess(data):
    from statsmodels.nonparametric.smoothers_lowess import lowess

    return [lambda: lowess(data["y"], data["x"], frac=0.3, it=3, return_sorted=False)]


def scipy_spline(data):
    from scipy.interpolate import make_smoothing_spline

    order = np.argsort(data["x"])
    return [lambda: make_smoothing_spline(data["x"][order], data["y"][order])(data["x"])]


def statsmodels_bandwidth(data):
    from statsmodels.nonparametric.kernel_regression import KernelReg

    return [lambda: KernelReg(data["y"], data["x"], "c", reg_type="ll", bw="cv_ls").fit()[0]]
