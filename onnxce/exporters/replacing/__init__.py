"""`lower`: putting the one lowering in the place of a model's own loss and softmax nodes."""
