"""One module or folder for each format. A format says where bytes lie; the engine moves them.

``base`` says what a format provides, ``registry`` lists them, and ``detect`` finds the one that a path means.
Readers and writers share ``entries``, ``parts``, ``assets`` and ``downloads``.
docs/contributing.md says how to add a format.
"""
