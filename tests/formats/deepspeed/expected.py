"""What a DeepSpeed run of ``Net`` should open as."""

import torch

from tests.formats.deepspeed.net import Net

TRAINED = [name for name, parameter in Net().named_parameters() if parameter.requires_grad]
MATRICES = [name for name, parameter in Net().named_parameters() if name in TRAINED and parameter.ndim > 1]


def with_steps(tensors, step=2):
    """The generator's ground truth has no step counts."""
    return tensors | {f"optimizer.state.{name}.step": torch.tensor(float(step)) for name in TRAINED}
