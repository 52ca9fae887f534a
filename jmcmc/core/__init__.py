"""Targets, supports, the sampler base class, kernels and random numbers."""
