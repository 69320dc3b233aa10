"""From a circuit's edges to a dictionary's atoms, and to gates and the mean direction."""
