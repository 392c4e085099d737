"""Run by test_scale.py in fresh processes: sharded data must give the one-device answer, without gathering X."""

import re
import sys

import jax
import numpy as np
from helpers import close, problem
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jaxreg as jr

axes, *cluster = sys.argv[1:]
if cluster:
    address, rank = cluster
    jax.distributed.initialize(
        address, 2, int(rank), cluster_detection_method="deactivate", coordinator_bind_address=address
    )
jax.config.update("jax_enable_x64", True)
mesh = jax.make_mesh((jax.device_count(),), ("part",), axis_types=(getattr(AxisType, axes),))


def spread(values, *spec):
    return jax.make_array_from_callback(
        values.shape, NamedSharding(mesh, PartitionSpec(*spec)), lambda part: values[part]
    )


def sweep(X, y):
    return jr.cross_validate(jr.Lasso(), X, y, grid=4, folds=3, tol=1e-10)


X, y = problem(96, 7)
rows, cv = spread(X, "part"), sweep(X, y)
sharded = sweep(rows, spread(y, "part"))
close(sharded.fold_loss, cv.fold_loss)
close(sharded.best.coef, cv.best.coef)
close(sharded.best.predict(rows).sum(), cv.best.predict(X).sum())

if not cluster:
    with jax.set_mesh(mesh):
        compiled = jax.jit(sweep).lower(rows, y).compile()
        close(compiled(rows, y).mean, cv.mean)
    assert not re.search(r"f64\[(96,7|7,96|4,24,7)\]", compiled.as_text())

Y = y[:, None] + np.random.default_rng(0).normal(size=(96, 16))
many, expected = (jr.cross_validate(jr.Ridge(), X, Y, grid=4, folds=3) for Y in (spread(Y, None, "part"), Y))
close(many.best.coef.sum(1), expected.best.coef.sum(1))
close(many.mean.sum(1), expected.mean.sum(1))
