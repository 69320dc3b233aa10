"""A learned edit that lowers a bias, and how it compares with blunter ones."""

KINDS = {"bias-repair": "result:BiasRepair", "gated-edit": "edit:GatedEdit"}
