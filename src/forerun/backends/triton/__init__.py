"""Runs the plan as one persistent GPU kernel. Importing any module here imports Triton."""
