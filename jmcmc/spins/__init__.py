"""Ising and Potts models on any graph, and the samplers that use their structure."""

from jmcmc.spins.chromatic import Chromatic
from jmcmc.spins.clusters import SwendsenWang
from jmcmc.spins.graphs import Graph
from jmcmc.spins.ising import Ising
from jmcmc.spins.lattices import lattice
from jmcmc.spins.networks import graph
from jmcmc.spins.potts import Potts

__all__ = ["Chromatic", "Graph", "Ising", "Potts", "SwendsenWang", "graph", "lattice"]
