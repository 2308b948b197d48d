"""Configuration. Its modules are internal; only the names in `__all__` are public."""

from forerun.config.devices import AttentionBackendEnum, AttentionConfig, CompilationConfig

__all__ = ["AttentionBackendEnum", "AttentionConfig", "CompilationConfig"]
