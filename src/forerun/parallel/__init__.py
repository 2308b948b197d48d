"""Runs one model over several processes or machines, through MPI."""
