"""The back end for NVIDIA GPUs. It follows the plans of the passes, and chooses nothing that a user could observe.

The MLIR module describes one thread: a tile is the list of the scalars in that thread's registers.
"""
