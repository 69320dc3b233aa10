"""The whole study of "Dissecting Bias in LLMs", with controls, on any supported model."""

EXPORTS = {"bias_study": "run", "fine_tune": "training"}
KINDS = {"bias-study": "result:BiasStudy", "circuit-shift": "shift_result:CircuitShift"}
