"""The physics case study for atoms: small PINNs, and the PhysSAE protocol on them."""
