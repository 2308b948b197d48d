"""One loaded model: its weights, backend and pages."""
