"""Quantised weights: which tensors make one, what they stand for, and how to make them.

A weight is stored as codes, and side tensors such as scales. ``coded`` finds those by their names, and ``survey`` has
one of the ``schemes`` say what they mean. ``dequantize``, ``cuts`` and ``together`` need that meaning; ``claims`` and
``guards`` need only the names, and so also protect a scheme that reshard cannot read. ``quantize`` chooses weights, and
gives them to a scheme's quantiser.
"""
