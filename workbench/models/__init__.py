"""Loading, tokens and anatomy. The only importer of transformer_lens."""
