"""The back end for AMD GPUs. Like NVIDIA's, its module describes one thread and follows the plans of the passes.

It emits LLVM's intrinsics, and only empty inline assembly: the LLVM that generates the code has no parser for it.
"""
