"""What can be said from observations alone: causal graphs of a table, and bounds on a stream of errors."""
