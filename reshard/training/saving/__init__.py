"""A save. ``steps`` takes each rank's ``contents``, and writes them as the ``output`` asks."""
