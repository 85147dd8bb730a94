"""The parts that torch's wrappers put into a model's names."""

WRAPPERS = frozenset(("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"))
MODULE_WRAPPER = "module"  # also AveragedModel's, and a word that a model may use itself
