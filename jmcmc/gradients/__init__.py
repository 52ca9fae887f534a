"""Averages over draws, and log Z, with right derivatives."""
