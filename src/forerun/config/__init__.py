"""Configuration. Its modules are internal; only the names in `__all__` are public."""

__all__: list[str] = []
