"""Gate thresholds as couplings to the mean direction that the residual stream carries."""
