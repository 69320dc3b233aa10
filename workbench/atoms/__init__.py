"""What a dictionary's atoms do in a model."""
