"""Run folders."""

import pytest
import torch

import reshard
from reshard.storage.staging import LocalTarget
from tests.support.corpus import copy_of


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def save_steps(run, *steps, **options):
    for step in steps:
        reshard.save({"w": torch.tensor([step])}, run / f"step_{step}", **options)


def test_the_latest_checkpoint_is_the_complete_one_with_the_highest_step(tmp_path):
    assert reshard.latest_checkpoint(tmp_path / "not yet") is None
    assert reshard.latest_checkpoint(tmp_path) is None
    save_steps(tmp_path, 10, 9)
    (tmp_path / ".step_11.partial" / "new").mkdir(parents=True)
    assert reshard.latest_checkpoint(tmp_path) == str(tmp_path / "step_10")

    (tmp_path / "step_12").mkdir()
    (copy_of("dcp-fsdp2", tmp_path).rename(tmp_path / "step_13") / ".metadata").unlink()
    with pytest.warns(reshard.ReshardWarning, match="Passed over") as passed:
        assert reshard.latest_checkpoint(tmp_path) == str(tmp_path / "step_10")
    assert len(passed) == 2

    torch.save({"w": torch.ones(1)}, tmp_path / "step_12" / "model.pt")
    with pytest.warns(reshard.ReshardWarning, match="step_13"):
        assert reshard.latest_checkpoint(tmp_path) == str(tmp_path / "step_12")


def test_pruning_deletes_only_old_checkpoints_and_interrupted_saves(tmp_path):
    save_steps(tmp_path, 1, 2, 3, 10)
    reshard.save({"w": 1}, tmp_path / "best")
    (tmp_path / "step_0").mkdir()
    (tmp_path / "step_0" / "notes.txt").write_text("mine")
    (tmp_path / "step_99").mkdir()
    (tmp_path / ".step_4.partial" / "new").mkdir(parents=True)
    with LocalTarget(tmp_path / "step_11").begin():
        deleted = reshard.prune_checkpoints(tmp_path, 2)
        assert names(tmp_path) == [".step_11.partial", "best", "step_0", "step_10", "step_3", "step_99"]
    assert deleted == [str(tmp_path / "step_2"), str(tmp_path / "step_1")]
    with pytest.raises(reshard.ReshardError, match="1 or more"):
        reshard.prune_checkpoints(tmp_path, 0)


def test_keep_last_never_deletes_the_checkpoint_just_saved(tmp_path):
    save_steps(tmp_path, 50, 60)
    save_steps(tmp_path, 1, 2, keep_last=2)
    reshard.async_save({"w": 3}, tmp_path / "step_3", keep_last=2).result()
    assert names(tmp_path) == ["step_2", "step_3", "step_50", "step_60"]
