"""From a graph of plain ops to a verified plan of tasks and events."""
