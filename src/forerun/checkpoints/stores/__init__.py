"""Finds the models that lie on this machine, in its own cache and in other programs' stores."""
