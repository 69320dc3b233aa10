"""What the nodes of a circuit compute."""
