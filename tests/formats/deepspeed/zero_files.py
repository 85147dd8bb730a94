"""Writes ZeRO checkpoints as DeepSpeed lays them out, with torch alone, for sizes and faults that the corpus lacks."""

import torch
from torch.nn.functional import pad

KEYS = ("exp_avg", "exp_avg_sq")


def partitions(tensors, stage, world):
    """Each rank's part of a flat group, with its padding."""
    if stage == 3:
        slices = [pad(t.flatten(), (0, -t.numel() % world)).view(world, -1) for t in tensors]
        return [row.clone() for row in torch.cat(slices, 1)]
    flat = torch.cat([t.flatten() for t in tensors])
    return [row.clone() for row in pad(flat, (0, -len(flat) % (2 * world))).view(world, -1)]


def write_zero(folder, groups, stage, world):
    """``groups`` lists a dict of names to shapes for each param group. Returns the tensors that should come out."""
    folder.mkdir(parents=True)
    generator = torch.Generator().manual_seed(0)
    expected, masters, moments = {}, [], []
    for shapes in groups:
        values = {key: [torch.rand(shape, generator=generator) for shape in shapes.values()] for key in ("", *KEYS)}
        masters.append(partitions(values[""], stage, world))
        moments.append({key: partitions(values[key], stage, world) for key in KEYS})
        for i, name in enumerate(shapes):
            expected[f"model.{name}"] = values[""][i]
            expected |= {f"optimizer.state.{name}.{key}": values[key][i] for key in KEYS}
            expected[f"optimizer.state.{name}.step"] = torch.tensor(5.0)

    names = [name for shapes in groups for name in shapes]
    model = {
        "module": {name: torch.empty(0) if stage == 3 else expected[f"model.{name}"].bfloat16() for name in names},
        "param_shapes": [{name: torch.Size(shape) for name, shape in shapes.items()} for shapes in groups],
        "global_steps": 5,
        "dp_world_size": world,
        "mp_world_size": 1,
    }
    for rank in range(world):
        # As FusedAdam keeps them: the step is an integer, and the one in the group is never counted up.
        wrapped = {
            "state": {n: {"step": 5} | {key: parts[key][rank] for key in KEYS} for n, parts in enumerate(moments)},
            "param_groups": [
                {"lr": 0.1, "bias_correction": True, "step": 0, "params": [n]} for n in range(len(groups))
            ],
        }
        own = [parts[rank] for parts in masters]
        if stage == 3:
            saved = {"fp32_flat_groups": own, "optimizer_state_dict": wrapped, "partition_count": world}
            torch.save(model, folder / f"zero_pp_rank_{rank}_mp_rank_00_model_states.pt")
        else:
            totals = [sum(torch.Size(shape).numel() for shape in shapes.values()) for shapes in groups]
            lean = [part[: max(total - rank * len(part), 0)].clone() for part, total in zip(own, totals, strict=True)]
            saved = {
                "single_partition_of_fp32_groups": lean,
                "group_paddings": [len(part) - len(kept) for part, kept in zip(own, lean, strict=True)],
                "base_optimizer_state": wrapped,
                "partition_count": [world] * len(groups),
            }
        file = folder / f"zero_pp_rank_{rank}_mp_rank_00_optim_states.pt"
        torch.save({"optimizer_state_dict": saved | {"zero_stage": stage}}, file)
    if stage != 3:
        torch.save(model, folder / "mp_rank_00_model_states.pt")
    return expected


def edit(file, change):
    """Save a file again after ``change`` has altered its content in place."""
    content = torch.load(file)
    change(content)
    torch.save(content, file)
