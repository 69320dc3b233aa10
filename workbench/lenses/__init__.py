"""Views of a prompt by its tokens: the logit lens, and attribution to the input."""
