"""The model behind the DeepSpeed cases of the corpus. It needs no DeepSpeed, so FSDP2 jobs can train it too."""

import torch
from torch import nn


class Net(nn.Module):
    """Tied head, a frozen matrix, two buffers, and a parameter smaller than the world size."""

    def __init__(self, vocab=37, dim=13, ffn=19):
        super().__init__()
        self.embed = nn.Embedding(vocab, dim)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(dim), nn.Linear(dim, ffn), nn.GELU(), nn.Linear(ffn, dim)) for _ in range(2)
        )
        self.frozen = nn.Linear(dim, dim, bias=False).requires_grad_(False)
        self.head = nn.Linear(dim, vocab, bias=False)
        self.head.weight = self.embed.weight
        self.gain = nn.Parameter(torch.rand(1) + 0.5)
        self.register_buffer("shift", torch.randn(dim))
        self.register_buffer("counter", torch.randint(2**40, (3,)))

    def forward(self, tokens):
        x = self.embed(tokens) + self.shift.to(self.gain.dtype)
        for block in self.blocks:
            x = x + block(x)
        logits = self.head(self.frozen(x)) * self.gain
        return nn.functional.cross_entropy(logits.float().flatten(0, 1), tokens.roll(1, 1).flatten())


def param_groups(net):
    trained = [p for p in net.parameters() if p.requires_grad]
    return [
        {"params": [p for p in trained if p.ndim > 1], "weight_decay": 0.1, "lr": 1e-2},
        {"params": [p for p in trained if p.ndim == 1], "weight_decay": 0.0, "lr": 3e-3},
    ]
