"""AMD GPUs, through HIP's runtime library."""
