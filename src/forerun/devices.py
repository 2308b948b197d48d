"""Exports what a plug-in for a new device builds on. docs/devices.md describes it."""

from forerun.backends.eager.plugin import Device

__all__ = ["Device"]
