"""Intervals, provenance and the saved format. Knows no analysis."""
