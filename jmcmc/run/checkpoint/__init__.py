"""Runs on disk. docs/checkpoints.md gives the format.

folder.py    the lock, and the one file that says what has been saved
durable.py   writes that outlast a loss of power
arrays.py    the draws, in Zarr
stored.py    one of those arrays, with its checksums
ondisk.py    what users get for an array too large to read
outline.py   a pytree's form, in JSON
carried.py   the state that a run goes on from, which only this version need understand
report.py    what `jm.load` shows, which every later version must
format_1.py  what `jm.load` works out for folders of the first format
saver.py     the keeper that a run writes through
"""
