import os
import sys

import faults
import jax
import numpy
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

if len(sys.argv) == 3:
    jax.distributed.initialize("127.0.0.1:7000", int(sys.argv[1]), int(sys.argv[2]))
else:
    jax.distributed.initialize()
rank = jax.process_index()
rows = NamedSharding(Mesh(numpy.array(jax.devices()), "data"), PartitionSpec("data"))
generator = numpy.random.default_rng(rank)


@jax.jit
def update(weights, batch):
    return weights - 0.1 * jax.grad(lambda w: ((batch @ w) ** 2).mean())(weights)


weights = numpy.ones((4, 2), "float32")
for step in range(1, 7):
    if step == 4:
        faults.strike(rank)
    if "--polls" in sys.argv:
        multihost_utils.reached_preemption_sync_point(step)
    batch = jax.make_array_from_process_local_data(rows, generator.random((8, 4), "float32"))
    weights = update(weights, batch).block_until_ready()
faults.report(
    rank=rank,
    sum=int(multihost_utils.process_allgather(numpy.array(rank + 1)).sum()),
    weights=weights.addressable_data(0).tolist(),
    sees_open_mpi="OMPI_COMM_WORLD_RANK" in os.environ,
)
