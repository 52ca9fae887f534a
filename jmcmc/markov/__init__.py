"""Markov chains on finitely many states, solved exactly."""

from jmcmc.markov.chain import FittedChain, MarkovChain

__all__ = ["FittedChain", "MarkovChain"]
