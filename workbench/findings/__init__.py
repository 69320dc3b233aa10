"""Export a result with its recipe, rerun it, and compare two results."""
