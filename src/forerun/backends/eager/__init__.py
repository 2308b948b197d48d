"""The graph, op by op: each op runs on the reference, or on a tuned kernel, wherever that is."""
