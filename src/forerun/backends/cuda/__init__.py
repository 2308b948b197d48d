"""Runs steps on an NVIDIA GPU, or on an emulated one, with the bits of the CPU's kernels."""
