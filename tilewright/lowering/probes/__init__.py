"""Instruments a finished program for `tile profile`: where each warp reads the clock, and what it does in between."""
