"""What the library's families share: views of their operands, prepared launches, and autograd."""
