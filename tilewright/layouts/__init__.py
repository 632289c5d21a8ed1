"""Layouts as linear maps over GF(2), like Triton's linear layouts, and the plans derived from them.

A *basis* is the coordinate that one bit of a register, lane, warp or offset number contributes. The bases of all the
set bits combine by XOR. A *plan* says, as plain data, which instructions move a tile and what they cost. Nothing here
knows the target: the lane count and the bank geometry come in as arguments.
"""
