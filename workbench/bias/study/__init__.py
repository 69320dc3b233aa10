"""The whole study of "Dissecting Bias in LLMs", with controls, on any supported model."""
