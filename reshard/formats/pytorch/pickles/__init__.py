"""Pickles, read and written as inert nodes: nothing that they name is imported or run."""
