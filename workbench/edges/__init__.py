"""Edges between heads and MLPs: their scores, circuits made of them, and the checks on those circuits."""

EXPORTS = {
    "attribute": "attribute",
    "evaluate": "evaluate",
    "Circuit": "circuit",
    "find_circuit": "find",
}
KINDS = {
    "graph": "graph:Graph",
    "circuit": "circuit:Circuit",
    "edge-scores": "scores:EdgeScores",
    "evaluation": "evaluation:Evaluation",
    "checked-circuit": "finding:CheckedCircuit",
}
