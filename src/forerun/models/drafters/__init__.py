"""Builds the drafters that read states inside their target: MTP layers, EAGLE-3 and DFlash."""
