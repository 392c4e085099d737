"""One sweep with the rows of X spread over every device of every process.

Usage: several_hosts.py [COORDINATOR:PORT PROCESSES RANK]. Without arguments it uses this process's devices.
"""

import sys

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

import jaxreg as jr

if len(sys.argv) > 1:
    address, processes, rank = sys.argv[1:]
    jax.distributed.initialize(
        address, int(processes), int(rank), cluster_detection_method="deactivate", coordinator_bind_address=address
    )
by_rows = NamedSharding(jax.make_mesh((jax.device_count(),), ("rows",)), PartitionSpec("rows"))

rng = np.random.default_rng(jax.process_index())  # each process holds only its own rows
X = rng.standard_normal((1000 * jax.local_device_count(), 20), np.float32)
y = X[:, 0] - X[:, 1] + rng.standard_normal(len(X), np.float32)
X, y = (jax.make_array_from_process_local_data(by_rows, part) for part in (X, y))

cv = jr.cross_validate(jr.Lasso(), X, y)
print(f"{len(X)} rows on {jax.device_count()} devices\n{cv}")
