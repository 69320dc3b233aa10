"""Probes: whether a concept can be read from a site, and from which tokens."""
