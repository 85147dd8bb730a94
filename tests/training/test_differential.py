"""Generated jobs resume on another number of ranks exactly as they do by torch alone.

Each is saved on 2 ranks and resumed on 3 and on 1, or saved on 1 and resumed on 3. One launch runs all of them.
"""

import os
import traceback
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import optim

import reshard
from tests.support.ranks import run_ranks
from tests.support.resuming import FORMATS, SWALR_NEEDS_PICKLE, exactly, said
from tests.training.generated import FEATURES, OPTIMIZERS, PARALLEL, SAVED_STEPS, SCHEDULERS, Job, recipe

RECIPES = [recipe(seed) for seed in range(*map(int, os.environ.get("RESHARD_TEST_SEEDS", "0:20").split(":")))]
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def savers(recipe):
    return 1 if recipe.saved_as == "plain" and recipe.seed % 2 else 2


def save(recipe, folder):
    job = Job(recipe, resumed=False).train(SAVED_STEPS)
    torch.save(job.whole(), folder / f"{recipe.seed}-{dist.get_rank() if dist.is_initialized() else 0}.pt")
    for to in FORMATS:
        reshard.save(job.state, folder / f"{recipe.seed}-{to}", to=to)


def differences(recipe, folder, formats):
    def course(job):
        return exactly(job.state, "loaded") | exactly(job.train(2).state, "later")

    stages = [torch.load(folder / f"{recipe.seed}-{rank}.pt") for rank in range(savers(recipe))]
    expected, found = course(Job(recipe, resumed=True).resume_by_torch(stages)), {}
    for to in formats:
        job = Job(recipe, resumed=True, rate=0.3)
        _, warned = said(reshard.load, job.state, folder / f"{recipe.seed}-{to}", allow_pickle=SWALR_NEEDS_PICKLE)
        own = course(job) | ({"warnings": warned} if warned else {})
        keys = sorted(own.keys() | expected.keys())
        found |= {(to, key): (own.get(key), expected.get(key)) for key in keys if own.get(key) != expected.get(key)}
    return found


def save_all(folder):
    for each in RECIPES:
        if savers(each) == 2:
            save(each, folder)


def resume_all(folder):
    warnings.simplefilter("ignore")
    found = {}
    for each in RECIPES:
        try:
            found[each.seed] = differences(each, folder, [FORMATS[each.seed % len(FORMATS)]])
        except Exception:  # the ranks fail alike, or else at the timeout
            found[each.seed] = traceback.format_exc()
    return found


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("generated")
    run_ranks(2, save_all, folder, timeout=900)
    for each in RECIPES:
        if savers(each) == 1:
            save(each, folder)
    return folder


@pytest.fixture(scope="module")
def on_three_ranks(folder):
    return run_ranks(3, resume_all, folder, timeout=900)


@pytest.mark.parametrize("recipe", RECIPES, ids=str)
def test_on_three_ranks(recipe, on_three_ranks):
    assert [found[recipe.seed] for found in on_three_ranks] == [{}] * 3, recipe.features


@pytest.mark.parametrize("recipe", RECIPES, ids=str)
def test_in_one_process_from_each_format(recipe, folder):
    assert differences(recipe, folder, FORMATS) == {}, recipe.features


def test_the_jobs_have_all_that_torch_offers():
    def classes(module, base):
        found = (getattr(module, name) for name in module.__all__)
        return {kind for kind in found if isinstance(kind, type) and issubclass(kind, base) and kind is not base}

    assert {each.optimizer for each in RECIPES} == classes(optim, optim.Optimizer) == set(OPTIMIZERS)
    schedulers = classes(optim.lr_scheduler, optim.lr_scheduler.LRScheduler) | {optim.swa_utils.SWALR}
    assert {each.scheduler for each in RECIPES} == schedulers == set(SCHEDULERS)
    assert {each.saved_as for each in RECIPES} == {each.resumed_as for each in RECIPES} == set(PARALLEL)
    assert {feature for each in RECIPES for feature in each.features} == set(FEATURES)
