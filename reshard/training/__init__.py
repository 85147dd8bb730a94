"""Saving and loading the live tensors of a training job.

The modules at this level are the public calls. Of the folders, each imports only from those above it::

    live/       a job's state: its modules, optimizers and values, and the memory of its tensors
    ranks/      what the ranks of a process group do together, and which of them holds which tile
    saving/     the steps of a save
    loading/    the steps of a load
    transfer/   weights from one live job to another
"""
