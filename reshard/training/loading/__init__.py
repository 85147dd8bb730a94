"""A load, in the order of its work::

translating, bare_names   the checkpoint gets the names that the state has
tree                      it is looked at as nested entries
matching                  each entry of the state is given what is stored for it, as a ``pending`` change. The
                          work is in ``tensors``, ``values``, ``modules``, ``objects`` and ``optimizers``
reads                     the tensors are filled, after which the objects are handed their states
"""
