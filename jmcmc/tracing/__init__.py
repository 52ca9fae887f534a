"""Trace users' functions, and read, compare and guard the programs that come out."""
