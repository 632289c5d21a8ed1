"""What launching on any GPU takes, apart from the calls of its driver."""
