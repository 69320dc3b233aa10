"""Edges between heads and MLPs: their scores, circuits made of them, and the checks on those circuits."""

EXPORTS = {
    "attribute": "attribute",
    "evaluate": "evaluate",
    "Circuit": "circuit",
    "find_circuit": "find",
    "faithfulness_curve": "curves",
    "verify_top": "verify",
    "breakdown": "views",
    "read_mib": "exchange",
    "write_mib": "exchange",
    "task_pairs": "tasks",
    "overlap": "overlap",
    "stability": "stability",
}
KINDS = {
    "graph": "graph:Graph",
    "circuit": "circuit:Circuit",
    "edge-scores": "scores:EdgeScores",
    "evaluation": "evaluation:Evaluation",
    "faithfulness-curve": "curve:FaithfulnessCurve",
    "overlap": "overlap:Overlap",
    "stability": "stability:Stability",
    "verified-top": "verified:VerifiedTop",
    "breakdown": "view:Breakdown",
    "checked-circuit": "finding:CheckedCircuit",
}
