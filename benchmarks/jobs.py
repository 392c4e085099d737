"""What is measured: each job's data, jaxreg's entry, the peers' entries, and how accuracy is judged.

An entry is (where it runs, function, options). The peer expected to be fastest comes first.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import datasets
import hard_data
import numpy as np
from datasets import regression


class Job(NamedTuple):
    data: Callable[[], dict]
    ours: tuple
    peers: dict
    violation: Callable | None = None  # without one, each peer's answer is compared with jaxreg's
    comparable: Callable = np.asarray  # jaxreg's answer in the peers' form
    size: Callable = partial(np.linalg.vector_norm, ord=np.inf)  # of an answer, which a difference is a share of


def sweep(n, p, kind="ar", rho=0.5, dtype="float64", family="gaussian", group=1):
    options = {"family": family, "group": group}
    peers = {"adelie": ("adelie", "adelie_sweep", options)} if family != "cox" else {}
    if group == 1:
        glmnet = {"glmnet": ("R", "glmnet", {"family": family})}
        peers = glmnet | peers if n > p else peers | glmnet
    if (family, group) == ("gaussian", 1):
        sklearn = {"scikit-learn": ("peers", "sklearn_sweep", {})}
        peers = sklearn | peers if n > p else peers | sklearn
    data = partial(regression, n, p, kind, rho, dtype=dtype, **options)
    return Job(data, ("ours", "sweep", options), peers, partial(datasets.violation, **options))


def versus(data, ours, peers=None, comparable=np.asarray, **options):
    entries = {}
    for name, peer in (peers or {}).items():
        entries[name] = (
            ("R", peer[0], dict(enumerate(peer[1:]))) if isinstance(peer, tuple) else ("peers", peer, options)
        )
    return Job(data, ("ours", ours, options), entries, None, comparable)


def default_sweep(data, family="gaussian", penalty="lasso"):
    """Each side picks its own grid, and answers with its lowest held-out loss. Only the lasso has a peer."""
    peers = {"glmnet": ("R", "glmnet_default", {"family": family})} if penalty == "lasso" else {}
    return Job(data, ("ours", "default_sweep", {"family": family, "penalty": penalty}), peers)


def amounts_sweep(family, claim_share):
    """As `default_sweep`, for the families that glum has too."""
    job = default_sweep(partial(hard_data.insurance, 10_000, claim_share), family)
    return job._replace(peers={"glum": ("peers", "glum_sweep", {"family": family})} | job.peers)


def correlated_jobs(n, p):
    """For MCP, the mean objective along the path of all rows is reported in place of a violation."""
    one, several = partial(datasets.correlated, n, p), partial(datasets.correlated, n, p, 5)
    return {
        f"multi-task/{n}x{p}": versus(several, "multi_task", {"glmnet": ("glmnet_multi_task",)}),
        f"relaxed/{n}x{p}": versus(one, "relaxed", {"glmnet": ("glmnet_relaxed",)}),
        f"mcp/{n}x{p}": versus(one, "mcp", {"skglm": "skglm_mcp"})._replace(violation=datasets.mean_mcp_objective),
    }


def additive_jobs(n, p, family):
    """The peers that approximate the model have a job of their own. Differences are in sds of the fitted values."""
    data, name = partial(datasets.additive, n, p, family), f"additive/{family}-{n}x{p}"
    exact = "gam" if n <= 10_000 else "bam"
    peers = {
        f"{name}-{exact}": {exact: ("mgcv", exact, family)},
        f"{name}-approximate": {"bam(discrete=TRUE)": ("mgcv", "discrete", family), "pyGAM": "pygam"},
    }
    return {job: versus(data, "additive", own, family=family)._replace(size=np.std) for job, own in peers.items()}


def real_jobs(folder):
    """For each set in a folder: the lasso under `real/`, and the other penalties under `real-net/` and the like."""
    families = {file: hard_data.family_of(file) for file in sorted(folder.glob("*.npz"))}
    return {
        f"real{'' if penalty == 'lasso' else '-' + penalty}/{file.stem}": default_sweep(
            partial(hard_data.real, file), family, penalty
        )
        for penalty in ("lasso", "net", "group", "fused")
        for file, family in families.items()
        if family in ("gaussian", "binomial", "poisson", "cox", "multinomial")
    }


def gradient(n, p, per_column):
    options = {"per_column": per_column}
    return Job(
        partial(regression, n, p),
        ("ours", "value_and_gradient", options),
        {"value alone": ("ours", "value", options)},
    )


LASSO_SHAPES = {
    "442x64": (442, 64, "ar", 0.7),
    "20000x500": (20_000, 500),
    "100000x1000": (100_000, 1000),
    "10000x300-equal": (10_000, 300, "equal", 0.8),
    "2000x2000": (2000, 2000),
    "500x10000": (500, 10_000),
    "7000x350-factor": (7000, 350, "factor", 0.7),
    "1500x2500-factor": (1500, 2500, "factor", 0.7),
    "400x12000-factor": (400, 12_000, "factor", 0.7),
}
tall, points = partial(regression, 20_000, 500), partial(datasets.curve, 20_000)
logistic = partial(regression, 200_000, 100, family="binomial")

JOBS = {
    "hard/spectra-300x100": default_sweep(partial(hard_data.spectra, 300, 100)),
    "hard/spectra-80x700": default_sweep(partial(hard_data.spectra, 80, 700)),
    "hard/fingerprints-200x1024": default_sweep(partial(hard_data.fingerprints, 200, 1024)),
    "hard/genotypes-500x3000": default_sweep(partial(hard_data.linked_genotypes, 500, 3000)),
    "hard/rare-events-10000x80": default_sweep(partial(hard_data.rare_events, 10_000), "binomial"),
    "hard/cox-interactions-2000x45": default_sweep(partial(hard_data.survival_with_interactions, 2000), "cox"),
    "hard/unequal-classes-3000x40": default_sweep(partial(hard_data.unequal_classes, 3000, 40), "multinomial"),
    **{f"lasso/{name}": sweep(*shape) for name, shape in LASSO_SHAPES.items()},
    **{f"lasso32/{name}": sweep(*shape, dtype="float32") for name, shape in LASSO_SHAPES.items()},
    "ridge/20000x500": versus(tall, "ridge", {"RidgeCV(cv=10)": "sklearn_ridge"}),
    "ridge/20000x500-loo": versus(tall, "ridge_loo", {"RidgeCV": "sklearn_ridge_loo"}),
    "small/lasso-fit-100x10": versus(partial(regression, 100, 10), "small_fit", {"scikit-learn": "sklearn_small_fit"}),
    "glm/logistic-10000x200": sweep(10_000, 200, rho=0.8, family="binomial"),
    "glm/poisson-10000x200": sweep(10_000, 200, family="poisson"),
    "glm/cox-5000x100": sweep(5000, 100, family="cox"),
    "glm/logistic-500x10000": sweep(500, 10_000, family="binomial"),
    "glm/poisson-500x10000": sweep(500, 10_000, family="poisson"),
    "amounts/gamma-10000x80": amounts_sweep("gamma", 1.0),
    "amounts/tweedie-10000x80": amounts_sweep("tweedie", 0.3),
    "inference/logistic-200000x100": versus(
        logistic, "logistic", {"statsmodels": "statsmodels_logistic", "R": ("glm",)}
    ),
    "inference/logistic-200000x100-glum": versus(logistic, "logistic", {"glum": "glum_logistic"}),
    "inference/cox-strata-50000x30": versus(
        partial(hard_data.stratified_survival, 50_000, 30, 20), "cox_with_strata", {"coxph": ("coxph",)}
    ),
    **{name: job for shape in ((5000, 200), (200, 3000)) for name, job in correlated_jobs(*shape).items()},
    **{
        name: job
        for shape in ((5000, 4), (200_000, 10))
        for family in ("gaussian", "binomial")
        for name, job in additive_jobs(*shape, family).items()
    },
    "group/20000x500": sweep(20_000, 500, group=5),
    "group/500x10000": sweep(500, 10_000, group=5),
    "fused/2000x500": versus(partial(regression, 2000, 500, group=5), "fused", {"cvxpy": "cvxpy_fused"}),
    "fused/2000x500-as-lasso": versus(partial(regression, 2000, 500, group=5), "curve_only"),
    "fused/signal-100000": versus(partial(datasets.steps, 100_000), "fused_signal"),
    "fused/signal-1000000": versus(partial(datasets.steps, 1_000_000), "fused_signal"),
    "gradient/5000x500-one": gradient(5000, 500, False),
    "gradient/5000x500-each": gradient(5000, 500, True),
    "gradient/500x10000-one": gradient(500, 10_000, False),
    "gradient/500x10000-each": gradient(500, 10_000, True),
    "classical/ols-50000x300": versus(partial(regression, 50_000, 300), "ols", {"statsmodels": "statsmodels_ols"}),
    "classical/lars-20000x500": versus(tall, "lars", {"lars_path": "sklearn_lars"}),
    "classical/lars-cv-20000x500": versus(tall, "lars_cv", {"LassoLarsCV": "sklearn_lars_cv"}),
    "classical/subsets-500x40": versus(partial(regression, 500, 40), "subsets", {"leaps": ("leaps",)}),
    "classical/pcr-2000x200": versus(
        partial(regression, 2000, 200), "components", {"GridSearchCV": "sklearn_components"}, name="PCR"
    ),
    "classical/pls-2000x200": versus(
        partial(regression, 2000, 200), "components", {"GridSearchCV": "sklearn_components"}, name="PLS"
    ),
    "smooth/loess-20000": versus(points, "loess", {"R direct": ("loess", "direct")}),
    "smooth/loess-20000-approximate": versus(points, "loess", {"R interpolated": ("loess", "interpolate")}),
    "smooth/loess-200000": versus(partial(datasets.curve, 200_000), "loess"),
    "smooth/lowess-20000": versus(points, "lowess", {"R lowess": ("lowess",), "statsmodels": "statsmodels_lowess"}),
    "smooth/spline-100000": versus(partial(datasets.curve, 100_000), "spline", {"smooth.spline": ("spline",)}),
    # SciPy refuses 10,000 random points as ill-posed.
    "smooth/spline-10000": versus(partial(datasets.curve, 10_000, even=True), "spline", {"SciPy": "scipy_spline"}),
    "smooth/bandwidth-2000": versus(partial(datasets.curve, 2000), "bandwidth", {"KernelReg": "statsmodels_bandwidth"}),
    "scale/targets-5000x500x2000": versus(
        partial(datasets.many_targets, 5000, 500, 2000),
        "ridge_targets",
        {"himalaya": "himalaya"},
        lambda mean: mean.min(0),
    ),
    "scale/targets-5000x500x20000": versus(partial(datasets.many_targets, 5000, 500, 20_000), "ridge_targets"),
    "scale/targets-3600x2000x20000": versus(partial(datasets.many_targets, 3600, 2000, 20_000), "ridge_targets"),
    "scale/int8-5000x10000": versus(partial(datasets.genotypes, 5000, 10_000), "curve_only"),
    "scale/int8-5000x100000": versus(partial(datasets.genotypes, 5000, 100_000), "curve_only"),
    "scale/sparse-100000x100000": versus(
        partial(datasets.sparse, 100_000, 100_000, 0.001), "sparse", {"glmnet": ("glmnet_sparse", "gaussian")}
    ),
    "scale/sparse-logistic-20000x30000": versus(
        partial(datasets.words, 20_000, 30_000), "sparse", {"glmnet": ("glmnet_sparse", "binomial")}, family="binomial"
    ),
    "scale/walk-forward-100000x200": versus(partial(regression, 100_000, 200), "walk_forward"),
    "scale/walk-forward-1000000x200": versus(partial(regression, 1_000_000, 200), "walk_forward"),
}
