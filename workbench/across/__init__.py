"""From a circuit's edges to a dictionary's atoms, and to gates and the mean direction."""

KINDS = {"atom-trace": "atoms_result:AtomTrace", "gate-trace": "gates_result:GateTrace"}
