"""The physics case study for atoms: small PINNs, and the PhysSAE protocol on them."""

EXPORTS = {"physsae": "protocol", "train_pinn": "training"}
KINDS = {"physsae": "study:Study", "physsae-fields": "study:Fields"}
