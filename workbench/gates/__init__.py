"""Gate thresholds as couplings to the mean direction that the residual stream carries."""

EXPORTS = {"decompose_gates": "analyses", "probe_gates": "analyses", "scan_gates": "analyses"}
KINDS = {"gates": "result:Gates", "gate-scan": "scan:GateScan"}
