"""The Hub's own client against a mock of the Hub."""

import time
from email.utils import formatdate
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

import reshard
from reshard.storage import hub as hub_module
from tests.support.corpus import copy_of, expected_tensors
from tests.support.hub import COMMIT, MODEL, mock_hub
from tests.support.litter import littered
from tests.support.ranks import run_ranks
from tests.support.tensors import assert_same_tensors

constants = pytest.importorskip("huggingface_hub.constants")
pytestmark = pytest.mark.filterwarnings("ignore::reshard.ReshardWarning")
URL = f"hf://{MODEL}"
TENSORS = {f"w{i}": torch.full((1024, 1024), float(i)) for i in range(4)}
TENSORS |= {f"b{i}": torch.full((256,), float(i)) for i in range(200)}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Its ``pauses`` are those that reshard would have slept."""
    (tmp_path / "model").mkdir()
    save_file(TENSORS, tmp_path / "model/model.safetensors")
    (tmp_path / "model/config.json").write_text("{}")
    with mock_hub(tmp_path / "model") as hub:
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setenv("HF_TOKEN", "hf_dummy")
        hub.pauses = []
        monkeypatch.setattr(hub_module, "time", SimpleNamespace(time=time.time, sleep=hub.pauses.append))
        yield hub


def converts(tmp_path):
    reshard.convert(URL, tmp_path / "out", to="hf")
    assert_same_tensors(load_file(tmp_path / "out/model.safetensors"), TENSORS)


def once(kind, status, headers, after=0):
    faults = iter([*[None] * after, (status, headers)])
    return lambda asked: next(faults, None) if asked == kind else None


def test_a_file_is_resolved_once_and_only_the_hub_sees_the_token(hub, tmp_path):
    converts(tmp_path)
    assert (hub.requests["api"], hub.requests["resolve"]) == (2, 2)
    assert hub.requests["cdn"] <= 16
    assert hub.bytes_sent < 1.1 * sum(tensor.nbytes for tensor in TENSORS.values())
    assert hub.tokens == {"api", "resolve"}


def test_small_tensors_share_requests_and_a_slice_fetches_little(hub):
    opened = reshard.open(f"{URL}@main/model.safetensors")
    assert all(torch.equal(opened[f"b{i}"][...], TENSORS[f"b{i}"]) for i in range(200))
    assert torch.equal(opened["w2"][5], TENSORS["w2"][5])
    assert hub.requests["cdn"] <= 3
    assert hub.bytes_sent < 1 << 20


def test_a_location_that_has_expired_is_resolved_again(hub, tmp_path):
    def expire(kind):
        hub.signature += kind == "cdn" and hub.requests["cdn"] == 3

    hub.fault = expire
    converts(tmp_path)
    assert hub.requests["resolve"] == 3


@pytest.mark.parametrize(("kind", "after"), [("api", 0), ("resolve", 0), ("resolve", 1), ("cdn", 2)])
@pytest.mark.parametrize(
    ("headers", "pause"),
    [({"RateLimit": '"resolvers";r=0;t=217'}, 218), ({"Retry-After": "30"}, 31), ({"Retry-After": "soon"}, 1)],
)
def test_a_429_is_waited_out_as_its_headers_say(kind, after, headers, pause, hub, tmp_path):
    hub.fault = once(kind, 429, headers, after)
    with pytest.warns(reshard.ReshardWarning, match="limit on requests"):
        converts(tmp_path)
    assert hub.pauses == [pause]


def test_a_429_may_name_a_date(hub, tmp_path):
    hub_module.time.time = lambda: 1_000_000
    hub.fault = once("resolve", 429, {"Retry-After": formatdate(1_000_090, usegmt=True)})
    converts(tmp_path)
    assert hub.pauses == [91]


@pytest.mark.parametrize(
    ("fault", "words", "pauses"),
    [
        ((429, {"RateLimit": '"resolvers";r=0;t=299'}), "limit on requests.*hf auth login", 3),
        ((503, {}), "Check the network", 6),
        ((403, {"X-Error-Code": "GatedRepo"}), "gated model", 0),
    ],
)
def test_a_refusal_that_lasts_is_one_error(fault, words, pauses, hub):
    hub.fault = lambda kind: fault if kind == "resolve" else None
    with pytest.raises(reshard.ReshardError, match=words):
        reshard.open(f"{URL}/model.safetensors")
    assert len(hub.pauses) == pauses


def test_a_model_whose_files_cannot_be_listed(hub):
    hub.fault = once("api", 404, {"X-Error-Message": "No such route."}, after=1)
    with pytest.raises(reshard.ReshardError) as refusal:
        reshard.open(URL)
    assert str(refusal.value) == (
        f"Cannot read the list of files of {URL}: the Hub answers 404 (No such route). "
        f"Run 'hf download {MODEL} --local-dir DIR', and give that folder."
    )


def test_a_failure_of_the_cdn_is_retried(hub, tmp_path):
    hub.fault = once("cdn", 502, {}, after=2)
    converts(tmp_path)
    assert hub.pauses == [1]


def test_a_folder_inside_with_litter_and_a_listing_of_several_pages(hub):
    littered(copy_of("ranks-fsdp2", hub.folder / "run"))
    for number in range(1000):
        (hub.folder / f"a{number}.log").touch()
    assert_same_tensors(reshard.open(f"{URL}/run/ranks-fsdp2"), expected_tensors("ranks-fsdp2"))
    assert hub.requests["api"] == 3


@pytest.mark.parametrize(
    ("url", "words"),
    [
        ("hf://org/other", "Check the name"),
        ("hf://org/a..b", "Check the name"),
        (f"{URL}/model.safetensor", "Did you mean"),
        (f"{URL}/a/b", "missing"),
    ],
)
def test_wrong_names(url, words, hub):
    with pytest.raises(reshard.ReshardError, match=words):
        reshard.open(url)


def _load_two_commits(endpoint):
    constants.HUGGINGFACE_CO_URL_TEMPLATE = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
    constants.ENDPOINT, constants.HF_HUB_OFFLINE, constants.HF_HUB_DISABLE_TELEMETRY = endpoint, False, True
    rank, state = torch.distributed.get_rank(), {"b1": torch.zeros(256)}
    with pytest.raises(reshard.ReshardError, match="another checkpoint under that path"):
        reshard.load(state, [URL, f"{URL}@{'1' * 40}"][rank])
    reshard.load(state, [URL, f"{URL}@{COMMIT}"][rank])
    assert_same_tensors(state, {"b1": TENSORS["b1"]})


def test_ranks_must_load_one_commit(hub):
    run_ranks(2, _load_two_commits, hub.url)


def test_a_recipe_takes_its_sizes_from_the_commit_of_the_weights(hub, tmp_path):
    (hub.folder / "params.json").write_text("{}")
    torch.save({"b1": TENSORS["b1"]}, hub.folder / "consolidated.pth")
    (tmp_path / "recipe.toml").write_text('[[step]]\nrename = "b1"\ninto = "bias"')
    hub.main = "1" * 40
    reshard.open(f"{URL}@{COMMIT}/consolidated.pth", recipe=tmp_path / "recipe.toml")
    assert hub.commits == {COMMIT}
