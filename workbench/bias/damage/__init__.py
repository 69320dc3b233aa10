"""What an intervention costs a model elsewhere, and which inputs it moves."""

KINDS = {
    "collateral-damage": "result:CollateralDamage",
    "representation-shift": "shift_result:RepresentationShift",
}
