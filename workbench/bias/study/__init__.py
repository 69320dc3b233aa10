"""The whole study of "Dissecting Bias in LLMs", with controls, on any supported model."""

KINDS = {"bias-study": "result:BiasStudy", "circuit-shift": "shift_result:CircuitShift"}
