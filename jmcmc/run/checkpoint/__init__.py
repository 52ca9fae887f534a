"""Runs on disk. docs/checkpoints.md gives the format.

folder.py    the lock, and the one file that says what has been saved
arrays.py    the draws, in Zarr
outline.py   a pytree's form, in JSON
carried.py   the state that a run goes on from, which only this version need understand
report.py    what `jm.load` shows, which every later version must
saver.py     the keeper that a run writes through
"""
