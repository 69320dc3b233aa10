"""Circuits of features, transcoders, and the attribution graph of one prompt."""
