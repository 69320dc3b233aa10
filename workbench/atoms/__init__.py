"""Sparse autoencoders, and the causal effects of their atoms. The only importer of sae_lens."""
