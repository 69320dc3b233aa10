"""A repair as a low-rank change of the weights, which transformers and peft open."""
