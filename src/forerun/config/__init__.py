"""Exports the public configuration classes, those in `__all__`. The modules here are internal."""

from forerun.config.devices import AttentionBackendEnum, AttentionConfig, CompilationConfig

__all__ = ["AttentionBackendEnum", "AttentionConfig", "CompilationConfig"]
