"""Reads what mpiexec or srun says of this process, without starting MPI."""

import os

# These variables give the size and the rank under MPICH and Intel MPI, Open MPI, and Slurm.
VARIABLES = (
    ("PMI_SIZE", "PMI_RANK"),
    ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK"),
    ("SLURM_STEP_NUM_TASKS", "SLURM_PROCID"),
)


def launched() -> tuple[int, int]:
    """Returns the number of ranks, and this process's rank."""
    for names in VARIABLES:
        size, rank = (os.environ.get(name, "") for name in names)
        if size.isdecimal() and rank.isdecimal():
            return int(size), int(rank)
    return 1, 0
