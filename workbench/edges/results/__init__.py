"""What the analyses of edges return. Imports no torch."""
