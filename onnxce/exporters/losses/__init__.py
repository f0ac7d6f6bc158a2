"""The mathematics of each loss, over the distribution that `softmax` gives and the arithmetic of `ops`."""
