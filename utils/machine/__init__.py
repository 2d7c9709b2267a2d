"""Describes this machine and its Python environments: the CPU, the GPUs, the libraries and the compilers."""
