"""Edges between heads and MLPs: their scores, circuits made of them, and the checks on those circuits."""
