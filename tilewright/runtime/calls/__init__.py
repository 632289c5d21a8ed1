"""From a Python call to a checked launch plan: arguments, shapes, overlap, and the fast path for repeated calls."""
