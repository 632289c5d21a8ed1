"""One build as a C file and a header, which need only the CUDA driver."""
