"""What an intervention costs a model elsewhere, and which inputs it moves."""
