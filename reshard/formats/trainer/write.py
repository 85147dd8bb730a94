"""Writes a step that ``trainer.train(resume_from_checkpoint=...)`` takes."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from reshard.checkpoint.checkpoint import CONFIG, Checkpoint
from reshard.engine.sink import Sink
from reshard.errors import ReshardError, warn
from reshard.formats import safetensors
from reshard.formats.assets import asset_documents
from reshard.formats.base import WriteOptions
from reshard.formats.deepspeed.write import write_universal
from reshard.formats.parts import side_by_side
from reshard.formats.pytorch.dcp import write as dcp
from reshard.formats.pytorch.optimizer_keys import is_optimizer, numbered
from reshard.formats.pytorch.tied_names import with_tied_names
from reshard.formats.pytorch.trees import Tree, checkpoint_of, saved_files, tree_of
from reshard.formats.trainer import adapters, files, random_states
from reshard.formats.trainer.optimizer import for_deepspeed, from_deepspeed, named, scheduler_at, with_state_for_all
from reshard.models.place import trim_padding
from reshard.text import count, some

Sinks = list[tuple[str, Sink]]
# DeepSpeed's own record of its job, which says nothing that the Trainer's files do not.
_DEEPSPEED_KEYS = ("ds_config", "global_steps", "global_samples", "skipped_steps")


def write(strategy: files.Strategy, checkpoint: Checkpoint, ranks: int | None) -> Sink:
    step = _Step(trim_padding(checkpoint))
    small: dict[str, object] = {}
    if "rng_state" in step.rest:
        states = random_states.by_rank(step.rest.pop("rng_state"))
        small |= random_states.files(states, ranks, random_states.ranks_in_arguments(checkpoint.assets))
        _tell_of_world_size(step.state, len(states), ranks)
    if strategy != "DeepSpeed" and "scaler" in step.rest:
        small[files.SCALER_FILE] = step.rest.pop("scaler")
    sinks = {"plain": step.plain, "FSDP": step.sharded, "DeepSpeed": step.universal}[strategy]()
    if step.scheduler:
        small[files.SCHEDULER_FILE] = step.scheduler
    if strategy != "DeepSpeed" and (others := [key for key in step.rest if key not in _DEEPSPEED_KEYS]):
        warn(f"Left out what this Trainer has no place for: {some(others, 40)}. To keep it, convert to zarr.")
    # transformers would take a config beside an adapter for a whole model's.
    carried = [key for key in checkpoint.assets if not (key == CONFIG and step.is_adapter)]
    assets = {key: checkpoint.assets[key] for key in sorted(carried, key=lambda key: key == files.STATE_FILE)}
    documents = partial(asset_documents, replace(checkpoint, assets=assets))
    return side_by_side([*sinks, ("", saved_files(small, checkpoint))], documents)


def _tell_of_world_size(state: Tree, before: int, after: int | None) -> None:
    if after is not None and after != before:
        shared = " The added ranks repeat the random states of the others." if after > before else ""
        warn(
            f"The run had {count(before, 'rank')}, each with batches of {state.get('train_batch_size')}. For the same "
            f"losses on {after}, keep ranks x batch size x gradient accumulation the same: the Trainer works out its "
            f"place in the data from that product and the step.{shared}"
        )


class _Step:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._source, self.rest = checkpoint, tree_of(checkpoint)
        if files.STATE_FILE not in checkpoint.assets or not isinstance(self.rest.get("model"), dict):
            lacks = "entries under 'model'" if files.STATE_FILE in checkpoint.assets else files.STATE_FILE
            raise ReshardError(
                f"{checkpoint.location} is no whole step of a Trainer: it has no {lacks}. Give a checkpoint-N folder, "
                "or a conversion of one with --from trainer. To start a new run from some weights, use --to hf."
            )
        self.state = files.trainer_state(checkpoint.assets[files.STATE_FILE]())
        self._model = replace(checkpoint_of(self.rest.pop("model"), checkpoint), assets=checkpoint.assets)
        adapters.refuse_unknown(self._model)
        self.is_adapter = adapters.are_adapter_names(self._model.tensors)
        self._optimizer: Tree = self.rest.pop("optimizer", {})
        if self._optimizer and not is_optimizer(self._optimizer):
            raise ReshardError(
                f"The optimizer of {checkpoint.location} lacks its param groups, or a part of them. "
                "Keep all of it, or leave all out with --exclude 'optimizer.*'."
            )
        self._by_deepspeed = "global_steps" in self.rest
        saved = self.rest.pop(
            "lr_scheduler", {}
        )  # by DeepSpeed: one of torch's has a last_epoch, and its own have none
        self.scheduler: Tree = self.rest.pop("scheduler", {}) or (saved if "last_epoch" in saved else {})
        self._deepspeed_scheduler = {} if "last_epoch" in saved else saved

    def _leave_deepspeed(self) -> None:
        """Without a scheduler's file, the Trainer would pass over the optimizer's too, and say nothing."""
        if self._optimizer and self._by_deepspeed:
            self._optimizer, self.scheduler = from_deepspeed(self._optimizer, self.scheduler, self._model)
        if self._optimizer and not self.scheduler:
            self.scheduler = scheduler_at(self.state["global_step"], self._optimizer)
            warn("The source has no scheduler of the Trainer's. The new job follows its own from this step on.")

    def _named_optimizer(self) -> Tree:
        return with_state_for_all(named(self._optimizer, self._model), self._model)

    def plain(self) -> Sinks:
        """The Trainer loads the file straight into its model, so it has the names in memory."""
        self._leave_deepspeed()
        tensors = self._model.distinct_tensors
        if self._model.objects:
            names = some(self._model.objects)
            warn(f"Left out the model's values that are no tensors: {names}. To keep them, use --to trainer-fsdp.")
        if self.is_adapter:
            weights = {"adapter_model.safetensors": {adapters.on_disk(name): t for name, t in tensors.items()}}
        else:
            weights = {"model.safetensors": tensors}
        optimizer = {files.OPTIMIZER_FILE: numbered(self._optimizer)} if self._optimizer else {}
        return [("", safetensors.write_files(weights)), ("", saved_files(optimizer, self._source))]

    def sharded(self) -> Sinks:
        self._leave_deepspeed()
        weights = tree_of(self._model if self.is_adapter else with_tied_names(self._model))
        if self.is_adapter:
            weights = {adapters.on_disk(name): tensor for name, tensor in weights.items()}
        parts = {files.MODEL_FOLDER: {"model": weights}}
        if self._optimizer:
            parts[files.OPTIMIZER_FOLDER] = {"optimizer": self._named_optimizer()}
        return [
            (f"{key}/", dcp.write(checkpoint_of(tree, self._source), WriteOptions())) for key, tree in parts.items()
        ]

    def universal(self) -> Sinks:
        if not self._optimizer:
            raise ReshardError(
                f"{self._source.location} has no optimizer state, without which the Trainer cannot resume under "
                "DeepSpeed. Use --to hf, and start a new run from those weights."
            )
        optimizer, self.scheduler = for_deepspeed(self._named_optimizer(), self.scheduler)
        groups = optimizer["param_groups"]
        if len(groups) == 1 and self._by_deepspeed and not self.is_adapter:
            # The loader pairs groups by position, and would pass over the biases and norms of a job that has two.
            optimizer["param_groups"] = [*groups, groups[0] | {"params": []}]
        state = {"global_steps": self.state["global_step"]} | self.rest
        state |= {"model": tree_of(self._model), "optimizer": optimizer}
        if scheduler := self._deepspeed_scheduler or self.scheduler:
            state["lr_scheduler"] = scheduler
        own = ' Leave "optimizer" out of it: that has one param group, and this run has more.' if groups[1:] else ""
        warn(f'To resume from this, add "checkpoint": {{"load_universal": true}} to the job\'s DeepSpeed config.{own}')
        return [("", write_universal(checkpoint_of(state, self._source), WriteOptions(), in_trainer=True))]
