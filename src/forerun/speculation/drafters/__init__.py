"""Loads and runs the small networks that draft from the states of the target."""
