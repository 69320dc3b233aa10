"""Pairs in batches, and the patched and differentiated passes over them."""
