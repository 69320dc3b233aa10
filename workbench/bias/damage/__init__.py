"""What an intervention costs a model elsewhere, and which inputs it moves."""

EXPORTS = {
    "damage_suite": "suite",
    "collateral_damage": "suite",
    "pnka": "similarity",
    "representation_shift": "shift",
}
KINDS = {
    "collateral-damage": "result:CollateralDamage",
    "representation-shift": "shift_result:RepresentationShift",
}
