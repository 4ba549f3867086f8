"""The CUDA driver interface, the kernels and their launchers."""
