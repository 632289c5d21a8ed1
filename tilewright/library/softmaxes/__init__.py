"""`softmax` and `cross_entropy`."""
