"""Seeded training jobs of every kind, and their resumption by torch alone."""

import random
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn, optim
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.optim import lr_scheduler as rates
from torch.optim import swa_utils

from tests.support.jobs import cut

VOCAB, WIDTH, LAYERS, SAVED_STEPS = 7, 4, 3, 3
PARALLEL = ("plain", "ddp", "pipeline", "fsdp2", "tp")
MUON = getattr(optim, "Muon", None)  # since torch 2.9
OPTIMIZERS = {
    optim.Adadelta: {},
    optim.Adafactor: {},
    optim.Adagrad: {"lr_decay": 0.1},
    optim.Adam: {"amsgrad": True},
    optim.Adamax: {},
    optim.AdamW: {},
    optim.ASGD: {"t0": 1},
    optim.LBFGS: {"max_iter": 2, "history_size": 3},
    MUON: {"ns_steps": 1},
    optim.NAdam: {},
    optim.RAdam: {},
    optim.RMSprop: {"momentum": 0.5, "centered": True},
    optim.Rprop: {},
    optim.SGD: {"momentum": 0.9},
    optim.SparseAdam: {},
}
OPTIMIZERS.pop(None, None)


def _each_rate(optimizer, factor):
    return [group["lr"] * factor for group in optimizer.param_groups]


def _cycling(optimizer):
    return {"cycle_momentum": bool(optimizer.defaults.keys() & {"momentum", "betas"})}


SCHEDULERS = {
    rates.ChainedScheduler: lambda o: {"schedulers": [rates.ConstantLR(o, 0.5, 4), rates.ExponentialLR(o, 0.9)]},
    rates.ConstantLR: lambda o: {"total_iters": 4},
    rates.CosineAnnealingLR: lambda o: {"T_max": 9},
    rates.CosineAnnealingWarmRestarts: lambda o: {"T_0": 2, "T_mult": 2},
    rates.CyclicLR: lambda o: (
        {"base_lr": _each_rate(o, 1), "max_lr": _each_rate(o, 2), "step_size_up": 2} | _cycling(o)
    ),
    rates.ExponentialLR: lambda o: {"gamma": 0.9},
    rates.LambdaLR: lambda o: {"lr_lambda": lambda step: 0.9**step},
    rates.LinearLR: lambda o: {},
    rates.MultiplicativeLR: lambda o: {"lr_lambda": lambda step: 0.9},
    rates.MultiStepLR: lambda o: {"milestones": [2, 4]},
    rates.OneCycleLR: lambda o: {"max_lr": _each_rate(o, 2), "total_steps": 12} | _cycling(o),
    rates.PolynomialLR: lambda o: {"total_iters": 9},
    rates.ReduceLROnPlateau: lambda o: {"patience": 1, "min_lr": _each_rate(o, 0.05)},
    rates.SequentialLR: lambda o: {"schedulers": [rates.LinearLR(o), rates.StepLR(o, 1)], "milestones": [4]},
    rates.StepLR: lambda o: {"step_size": 2},
    swa_utils.SWALR: lambda o: {"swa_lr": _each_rate(o, 0.5)},
}
FEATURES = ("amp", "averaged", "late average", "tied", "frozen", "lazy", "hooks", "mixed", "by layer", "tensor rate")


class Recipe(NamedTuple):
    seed: int
    optimizer: type
    scheduler: type
    saved_as: str
    resumed_as: str
    features: tuple[str, ...]

    def __str__(self):
        return f"{self.seed}-{self.optimizer.__name__}-{self.scheduler.__name__}-{self.saved_as}-{self.resumed_as}"


def recipe(seed):
    """Any 16 in a row have each optimizer and scheduler. What torch itself cannot run is left out."""
    kind, scheduler = list(OPTIMIZERS)[seed % len(OPTIMIZERS)], list(SCHEDULERS)[seed % len(SCHEDULERS)]
    chance = random.Random(seed)
    features = {feature for feature in FEATURES if chance.random() < 0.4}
    ways = PARALLEL[: {optim.LBFGS: 2, optim.SparseAdam: 2, optim.Adafactor: 3, optim.Rprop: 3}.get(kind)]
    saved_as, resumed_as = chance.choice(ways), chance.choice(ways)
    if kind is optim.LBFGS:  # which takes one group of one dtype, and a closure
        features -= {"amp", "mixed", "by layer", "lazy"}
    if kind is optim.SparseAdam or "pipeline" in (saved_as, resumed_as):
        features -= {"tied"}
    if kind in (optim.Adagrad, MUON):  # which look at shapes when they are made
        features -= {"lazy"}
    if {saved_as, resumed_as} & {"fsdp2", "tp"} or "mixed" in features:  # torch's scaler on the CPU takes neither
        features -= {"amp"}
    if resumed_as == "pipeline" and "hooks" in features:  # only a weight's stored name shows its stage
        features -= {"late average"}
    if scheduler is rates.SequentialLR and torch.__version__ < "2.10":  # which makes one tensor of lr and initial_lr
        features -= {"tensor rate"}
    return Recipe(seed, kind, scheduler, saved_as, resumed_as, tuple(sorted(features)))


class Block(nn.Module):
    def __init__(self, lazy):
        super().__init__()
        self.up, self.down = nn.LazyLinear(6) if lazy else nn.Linear(WIDTH, 6), nn.Linear(6, WIDTH)

    def forward(self, x):
        return x + self.down(self.up(x.to(self.down.weight.dtype)).tanh()).to(x.dtype)


class Gain(nn.Module):
    """Stored under another name and with the other sign, and with extra state that grows."""

    def __init__(self):
        super().__init__()
        self.gain, self.calls = nn.Parameter(torch.rand(WIDTH)), {}
        self.register_state_dict_post_hook(_store_as_loss)
        self.register_load_state_dict_pre_hook(_load_as_gain)

    def forward(self, x):
        self.calls[len(self.calls)] = (len(self.calls), "seen")
        return x * self.gain * (1 + len(self.calls) / 10)

    def get_extra_state(self):
        return dict(self.calls)

    def set_extra_state(self, state):
        self.calls = state


def _store_as_loss(module, state, prefix, metadata):
    state[f"{prefix}loss"] = -state.pop(f"{prefix}gain")


def _load_as_gain(module, state, prefix, *_):
    state[f"{prefix}gain"] = -state.pop(f"{prefix}loss")


class Net(nn.Module):
    """Or those of its layers that one stage of a pipeline has, which then trains by itself."""

    def __init__(self, recipe, layers, lazy):
        super().__init__()
        self.layers = nn.ModuleDict({str(layer): Block(lazy and layer == 1) for layer in layers})
        self.embed = nn.Embedding(VOCAB, WIDTH, sparse=recipe.optimizer is optim.SparseAdam) if 0 in layers else None
        self.gain = Gain() if "hooks" in recipe.features and 1 in layers else None
        self.head = nn.Linear(WIDTH, VOCAB, bias=False) if LAYERS - 1 in layers else None
        if "tied" in recipe.features:
            self.head.weight = self.embed.weight
        if "frozen" in recipe.features and 0 in layers:
            self.layers["0"].up.requires_grad_(False)
        if "mixed" in recipe.features and 2 in layers:
            self.layers["2"].bfloat16()

    def forward(self, tokens):
        x = self.embed(tokens) if self.embed else (tokens[:, None] + torch.arange(WIDTH)).sin()
        for layer in filter(None, (*self.layers.values(), self.gain, self.head)):
            x = layer(x)
        return x.float().square().mean()


class LateAverage:
    """It has no tensors until the first step."""

    def __init__(self):
        self.shadow, self.updates = {}, 0

    def update(self, parameters):
        self.updates += 1
        for name, parameter in parameters.items():
            self.shadow[name] = self.shadow.get(name, parameter.detach()) * 0.5 + parameter.detach() * 0.5

    def state_dict(self):
        return {"shadow": self.shadow, "updates": self.updates}

    def load_state_dict(self, state):
        self.shadow, self.updates = state["shadow"], state["updates"]


def _spread(net, way, mesh):
    for block in net.layers.values() if way == "tp" else ():
        parallelize_module(block, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
    for module in (*net.layers.values(), net) if way == "fsdp2" else ():
        fully_shard(module, mesh=mesh)
    return DistributedDataParallel(net) if way == "ddp" else net


class Job:
    """A resumed one lists its groups in the other order. ``rate`` scales all that a checkpoint should overwrite."""

    def __init__(self, recipe, *, resumed, rate=0.01):
        alone = not dist.is_initialized()
        rank, size = (0, 1) if alone else (dist.get_rank(), dist.get_world_size())
        self.recipe, self.way = recipe, "plain" if alone else recipe.resumed_as if resumed else recipe.saved_as
        # LBFGS steers by the loss, which DDP does not average.
        self._data = rank if self.way in ("ddp", "fsdp2") and recipe.optimizer is not optim.LBFGS else 0
        layers = [layer for layer in range(LAYERS) if self.way != "pipeline" or layer * size // LAYERS == rank]
        mesh = None if alone else init_device_mesh("cpu", (size,))
        torch.manual_seed(recipe.seed + resumed)
        self.net = Net(recipe, layers, lazy="lazy" in recipe.features and self.way in ("plain", "pipeline"))
        self.state = {"model": _spread(self.net, self.way, mesh), "step": 0}
        self.parameters = dict(self.net.named_parameters())

        self.groups = self._groups(rate, reverse=resumed)
        self.optimizer = recipe.optimizer(list(self.groups.values()), **OPTIMIZERS[recipe.optimizer])
        self.scheduler = recipe.scheduler(optimizer=self.optimizer, **SCHEDULERS[recipe.scheduler](self.optimizer))
        self.scaler = torch.amp.GradScaler("cpu", 4.0, growth_interval=2, enabled="amp" in recipe.features)
        self.state |= {"scheduler": self.scheduler, "optimizer": self.optimizer, "scaler": self.scaler}
        if "averaged" in recipe.features:
            self.state["averaged"] = swa_utils.AveragedModel(Net(recipe, layers, lazy=False), avg_fn=_halfway)
            _spread(self.state["averaged"].module, "plain" if self.way == "ddp" else self.way, mesh)
        if "late average" in recipe.features:
            self.state["late"] = LateAverage()

    def _groups(self, rate, reverse):
        kind, features, groups = self.recipe.optimizer, self.recipe.features, {}
        for name, parameter in self.parameters.items():
            is_matrix = name.endswith("weight")
            if {MUON: is_matrix, optim.SparseAdam: name == "embed.weight"}.get(kind, True):
                layer = int(name.split(".")[1]) if name.startswith("layers") else LAYERS
                label = 0 if kind is optim.LBFGS else layer if "by layer" in features else int(is_matrix)
                own = torch.tensor(rate / (label + 1)) if "tensor rate" in features else rate / (label + 1)
                groups.setdefault(label, {"params": [], "lr": own})["params"].append(parameter)
        return dict(sorted(groups.items(), reverse=reverse))

    def _loss(self):
        self.optimizer.zero_grad()
        generator = torch.Generator().manual_seed(10 * self.state["step"] + self._data)
        with torch.autocast("cpu", enabled=self.scaler.is_enabled()):
            loss = self.state["model"](torch.randint(VOCAB, (5,), generator=generator))
        self.scaler.scale(loss).backward()
        return loss

    def _schedule(self):
        self.scheduler.step(*[1.0] * (self.recipe.scheduler is rates.ReduceLROnPlateau))

    def train(self, steps):
        for _ in range(steps):
            if self.recipe.optimizer is optim.LBFGS:
                self.optimizer.step(self._loss)
            else:
                self._loss()
                self.scaler.step(self.optimizer)
                self.scaler.update()
            self._schedule()
            self.state["step"] += 1
            if "averaged" in self.state:
                self.state["averaged"].update_parameters(self.net)
            if "late" in self.state:
                self.state["late"].update(self.parameters)
        return self

    def whole(self):
        """This rank's layers with all their state, as whole tensors by name."""
        own = {key: self.state[key].state_dict() for key in ("scaler", "averaged", "late") if key in self.state}
        state = {name: self.optimizer.state[p] for name, p in self.parameters.items() if p in self.optimizer.state}
        saved = own | {"model": self.net.state_dict(), "optimizer": state}
        return torch.utils._pytree.tree_map_only(DTensor, DTensor.full_tensor, saved)

    def resume_by_torch(self, stages):
        """``stages`` is what ``whole`` gave on each rank. The schedule is played again."""

        def merged(pick):
            return {name: value for stage in stages for name, value in pick(stage).items()}

        for key, module in (("model", self.net), ("averaged", self.state.get("averaged"))):
            if module is not None:
                saved = merged(lambda stage, key=key: stage[key])
                module.load_state_dict({name: _like(saved[name], own) for name, own in module.state_dict().items()})
        if "late" in self.state:
            saved = merged(lambda stage: stage["late"]["shadow"])
            shadow = {name: _like(saved[name], parameter) for name, parameter in self.parameters.items()}
            self.state["late"].load_state_dict(stages[0]["late"] | {"shadow": shadow})
        self.scaler.load_state_dict(stages[0]["scaler"])
        self.state["step"] = SAVED_STEPS
        for _ in range(SAVED_STEPS):
            self._schedule()

        saved, names = merged(lambda stage: stage["optimizer"]), {p: name for name, p in self.parameters.items()}
        listed = [parameter for group in self.optimizer.param_groups for parameter in group["params"]]
        state = {
            number: {key: _like(value, parameter) for key, value in saved[names[parameter]].items()}
            for number, parameter in enumerate(listed)
            if names[parameter] in saved
        }
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": state})
        for number, own in state.items():  # torch rounds these to a bfloat16 parameter's dtype
            self.optimizer.state[listed[number]].update(
                {key: own[key] for key in own.keys() & {"mu_product", "eta", "mu"}}
            )
        return self


def _halfway(average, parameter, _):
    return (average + parameter) / 2


def _like(value, own):
    if not isinstance(own, DTensor) or not isinstance(value, torch.Tensor) or not value.ndim:
        return value
    return cut(value, own.device_mesh, own.placements)
