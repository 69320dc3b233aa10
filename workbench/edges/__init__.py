"""Edges between heads and MLPs: their scores, circuits made of them, and the checks on those circuits."""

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
