"""Dictionaries: loading, training and judging them. The only importer of sae_lens."""
