import faults
from mpi4py import MPI

world = MPI.COMM_WORLD
world.Barrier()
faults.strike(world.rank)
neighbours = world.Split_type(MPI.COMM_TYPE_SHARED).size
faults.report(rank=world.rank, sum=world.allreduce(world.rank + 1), neighbours=neighbours)
