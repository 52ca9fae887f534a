"""Where a run's records go: to memory, or to a folder. docs/checkpoints.md gives its format.

memory.py      the base class, which keeps them in memory
checkpoint.py  the storage that writes a folder, and resumes from it
folder.py      the lock, and the one file that says what has been saved
durable.py     writes that outlast a loss of power
arrays.py      the draws, in Zarr
stored.py      one of those arrays, with its checksums
ondisk.py      what users get for an array too large to read
outline.py     a pytree's form, in JSON
carried.py     the state that a run goes on from, which only this version need understand
report.py      what a folder says of its run, which every later version must understand
load.py        `jm.load`, which reads that
format_1.py    what it works out for folders of the first format
"""
