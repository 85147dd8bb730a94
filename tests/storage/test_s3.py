"""Object stores, against a real S3 server."""

import itertools
import math
import os
import random
import threading
import uuid

import obstore
import pytest
import torch
import torch.distributed as dist
import zarr
from safetensors.torch import load, save_file

import reshard
from reshard.engine import units
from reshard.storage import bucket, lease, upload
from tests.support import s3
from tests.support.corpus import checkpoint_of, copy_of, expected_tensors
from tests.support.litter import littered
from tests.support.manual import command, succeed
from tests.support.ranks import run_ranks
from tests.support.tensors import assert_same_tensors

pytestmark = [
    pytest.mark.skipif(
        not s3.WEED, reason="needs SeaweedFS: micromamba create -p .venv/seaweedfs -c conda-forge seaweedfs"
    ),
    pytest.mark.filterwarnings("ignore::reshard.ReshardWarning"),
]
LARGE = {
    "a.o_proj.weight": torch.arange(1500 * 2048, dtype=torch.int32).reshape(1500, 2048),
    "a.q_proj.weight": torch.arange(0, -700 * 2048, -1, dtype=torch.int32).reshape(700, 2048),
    "a.norm.weight": torch.arange(2048.0),
}
SMALL = {name: tensor[:8].clone() for name, tensor in LARGE.items()}
LARGE_BYTES = sum(tensor.nbytes for tensor in LARGE.values())


class Store:
    """A fresh prefix: reshard reaches it through the proxy, and the test directly."""

    def __init__(self, port, proxy):
        self.client, self.proxy, self.prefix = s3.client(port), proxy, uuid.uuid4().hex

    def url(self, name):
        return f"s3://{s3.BUCKET}/{self.prefix}/{name}"

    def upload(self, folder, name):
        for file in filter(os.path.isfile, folder.rglob("*")):
            obstore.put(self.client, f"{self.prefix}/{name}/{file.relative_to(folder)}", file)
        return self.url(name)

    def paths(self):
        return [found["path"].partition("/")[2] for found in obstore.list(self.client, self.prefix).collect()]

    def get(self, key):
        return bytes(obstore.get(self.client, f"{self.prefix}/{key}").bytes())

    def download(self, folder):
        for key in self.paths():
            (folder / key).parent.mkdir(parents=True, exist_ok=True)
            (folder / key).write_bytes(self.get(key))
        return folder


@pytest.fixture(scope="module")
def port(tmp_path_factory):
    with s3.seaweedfs(tmp_path_factory.mktemp("s3")) as port:
        yield port


@pytest.fixture
def store(port, monkeypatch):
    with s3.Proxy(port) as proxy:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            monkeypatch.delenv(name)
        for name, value in s3.environment(proxy.port).items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr(bucket, "_MAX_PAUSE_SECONDS", 0.1)
        yield Store(port, proxy)


def as_dcp(tensors, folder):
    save_file(tensors, folder / "in.safetensors")
    reshard.convert(folder / "in.safetensors", folder / "dcp", to="dcp", mesh="dp=4")
    return folder / "dcp"


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    return as_dcp(LARGE, tmp_path_factory.mktemp("large"))


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return as_dcp(SMALL, tmp_path_factory.mktemp("small"))


def test_the_command_of_the_guide(store, cli):
    store.upload(checkpoint_of("dcp-fsdp2"), "runs/llama/step_1000")
    succeed(cli, [word.replace("s3://", store.url("")) for word in command("docs/guides/clusters.md", "s3://")])
    model = {name[6:]: tensor for name, tensor in expected_tensors("dcp-fsdp2").items() if name.startswith("model.")}
    assert_same_tensors(load(store.get("models/llama/model.safetensors")), model)


def test_the_main_job_from_bucket_to_bucket(store, tmp_path, cli):
    source = store.upload(checkpoint_of("dcp-zoo"), "run/step_1000")
    assert cli("convert", store.url("run"), store.url("out.zarr/"), "--mesh", "dp=2").status == 0
    assert cli("diff", source, store.url("out.zarr")).status == 0
    assert cli("verify", store.url("out.zarr")).status == 0
    assert cli("convert", store.url("out.zarr"), store.url("out.safetensors")).status == 0
    assert_same_tensors(reshard.open(store.url("out.safetensors")), expected_tensors("dcp-zoo"))
    plain = zarr.open_group(store.download(tmp_path) / "out.zarr", mode="r")
    assert plain["layout.permuted"][...].tolist() == expected_tensors("dcp-zoo")["layout.permuted"].tolist()
    assert not [key for key in store.paths() if "unfinished" in key]


@pytest.mark.parametrize(
    "options",
    [
        {"to": "safetensors"},
        {"to": "torch"},
        {"to": "hf", "max_shard_size": "13MB"},
        {"to": "zarr", "mesh": "tp=2"},
        {"to": "zarr", "mesh": "tp=2", "packed": True},
        {"to": "dcp", "mesh": "dp=2,tp=2"},
        {"to": "ranks", "mesh": "tp=3", "max_memory": "32MiB"},
    ],
    ids=str,
)
def test_each_format_uploads_as_it_would_be_on_a_disk(options, store, large, tmp_path):
    reshard.convert(large, store.url("out"), **options)
    copy = store.download(tmp_path) / "out"
    assert_same_tensors(reshard.open(copy), LARGE)
    assert reshard.verify(copy).ok
    assert max(sent for _, _, sent, _ in store.proxy.requests) <= upload.MIN_PART_BYTES


def test_rows_to_columns_reads_the_source_once(store, large):
    reshard.convert(store.upload(large, "in"), store.url("out.zarr"), mesh="tp=4")
    assert LARGE_BYTES <= store.proxy.bytes_read <= 1.1 * LARGE_BYTES
    assert_same_tensors(reshard.open(store.url("out.zarr")), LARGE)


def test_neighbouring_reads_are_merged(store, tmp_path):
    tensors = {f"t{i}": torch.full((64, 64), float(i)) for i in range(600)}
    (tmp_path / "in").mkdir()
    save_file(tensors, tmp_path / "in/model.safetensors")
    reshard.convert(store.upload(tmp_path / "in", "in"), tmp_path / "out.safetensors")
    assert_same_tensors(load((tmp_path / "out.safetensors").read_bytes()), tensors)
    assert len(store.proxy.requests) < 40


def test_a_listing_of_several_pages(store):
    for number in range(1100):
        obstore.put(store.client, f"{store.prefix}/in/.{number}.log", b"x")
    assert_same_tensors(reshard.open(store.upload(checkpoint_of("dcp-hsdp"), "in")), expected_tensors("dcp-hsdp"))


@pytest.mark.parametrize("seed", range(3))
def test_503s_and_cut_connections_are_retried(seed, store, large):
    source, generator, faults = store.upload(large, "in"), random.Random(seed), []

    def fault(method, path):
        faults.append(generator.choice(["503", "cut", None, None, None, None]) if len(faults) < 80 else None)
        return faults[-1]

    store.proxy.fault = fault
    reshard.convert(source, store.url("out.zarr"), mesh="tp=2")
    assert_same_tensors(reshard.open(store.url("out.zarr")), LARGE)
    assert {"503", "cut"} <= set(faults)


@pytest.mark.parametrize("options", [{"to": "zarr"}, {"to": "hf"}, {"to": "safetensors"}], ids=str)
def test_an_interrupted_upload_never_opens_and_resumes(options, store, tmp_path, monkeypatch):
    monkeypatch.setattr(units, "MIN_UNIT_BYTES", 16)
    monkeypatch.setattr(lease, "LEASE_SECONDS", 0.05)
    tensors = {"a": torch.arange(8.0), "b": torch.arange(6.0)}
    save_file(tensors, tmp_path / "in.safetensors")
    for allowed in itertools.count():
        writes, target = itertools.count(), store.url(f"out{allowed}")

        def fault(method, path, writes=writes, allowed=allowed):
            heartbeat = method == "PUT" and path.endswith("lease") and allowed
            return "403" if method not in ("GET", "HEAD") and not heartbeat and next(writes) >= allowed else None

        store.proxy.fault = fault
        try:
            reshard.convert(tmp_path / "in.safetensors", target, **options)
            break
        except reshard.ReshardError:
            store.proxy.fault = lambda *_: None
        with pytest.raises(reshard.ReshardError, match=r"unfinished|does not exist"):
            reshard.open(target)
        reshard.convert(tmp_path / "in.safetensors", target, resume=True, **options)
        assert_same_tensors(reshard.open(target), tensors)
    assert allowed > 0


MOMENTS = {
    "first request": lambda method, path: True,
    "read": lambda method, path: method == "GET" and path.endswith("2_0.distcp"),
    "lease": lambda method, path: method == "PUT" and path.endswith("lease"),
    "start of an upload": lambda method, path: method == "POST" and "uploads" in path,
    "part": lambda method, path: "partNumber=2" in path,
    "end of an upload": lambda method, path: method == "POST" and "uploadId" in path,
    "commit": lambda method, path: method == "PUT" and path.endswith("out/zarr.json"),
}


@pytest.fixture
def job(moment, store, large, small):
    """The source's URL, its tensors, and the target's format. Only one large file is uploaded in parts."""
    if "upload" in moment or moment == "part":
        return store.upload(large, "in"), LARGE, "hf"
    return store.upload(small, "in"), SMALL, "zarr"


@pytest.mark.parametrize(("moment", "kind"), [*zip(MOMENTS, itertools.cycle(["reset", "503"])), ("part", "503")])
def test_an_outage_that_outlasts_the_clients_retries_and_the_lease_is_ridden_out(moment, kind, store, job, monkeypatch):
    monkeypatch.setattr(bucket, "_ROUND_SECONDS", 0.01)
    monkeypatch.setattr(lease, "LEASE_SECONDS", 0.4)
    source, tensors, to = job
    store.proxy.fault = outage = s3.Outage(kind, 0.6, MOMENTS[moment])
    reshard.convert(source, store.url("out"), to=to)
    assert outage.refused
    assert_same_tensors(reshard.open(store.url("out")), tensors)
    assert not [key for key in store.paths() if "unfinished" in key]


@pytest.mark.parametrize(("moment", "kind"), [("read", "503"), ("part", "reset"), ("commit", "503")])
def test_a_longer_outage_fails_clearly_and_resumes(moment, kind, store, job, monkeypatch):
    source, tensors, to = job
    nbytes = sum(tensor.nbytes for tensor in tensors.values())
    monkeypatch.setattr(units, "MIN_UNIT_BYTES", nbytes // 4)
    monkeypatch.setattr(lease, "LEASE_SECONDS", 0.2)
    store.proxy.fault = s3.Outage(kind, math.inf, MOMENTS[moment])
    with monkeypatch.context() as patch:
        patch.setattr(bucket, "PATIENCE_SECONDS", 0.3)
        with pytest.raises(reshard.ReshardError, match=r"has not answered.*Check the network.*--resume"):
            reshard.convert(source, store.url("out"), to=to)
    store.proxy.fault = lambda *_: None
    with pytest.raises(reshard.ReshardError, match=r"unfinished|does not exist"):
        reshard.open(store.url("out"))
    done = reshard.convert(source, store.url("out"), to=to, resume=True)
    assert moment != "commit" or done.bytes_resumed == nbytes
    assert_same_tensors(reshard.open(store.url("out")), tensors)


def test_an_outage_does_not_count_against_the_holder_of_a_lease(store, large, monkeypatch):
    monkeypatch.setattr(lease, "LEASE_SECONDS", 0.3)
    reads = itertools.count(1)

    def renew(beat):
        text = f'{{"token": "theirs", "plan": null, "beat": {beat}}}'
        obstore.put(store.client, f"{store.prefix}/out.zarr/_reshard_unfinished/lease", text.encode())

    def begins(method, path):
        return method == "GET" and path.endswith("lease") and next(reads) == 2

    def fault(method, path):
        if (kind := outage(method, path)) is None and outage.began and method == "GET" and next(reads) > 4:
            renew(1)  # the holder is a little later than its rival in finding the store again
        return kind

    renew(0)
    outage, store.proxy.fault = s3.Outage("503", 0.5, begins), fault
    with pytest.raises(reshard.ReshardError, match="Another process is writing"):
        reshard.convert(large, store.url("out.zarr"))


def test_no_credentials_are_no_outage(store, monkeypatch):
    def no_role(*_):
        raise obstore.exceptions.GenericError(
            "Error performing PUT http://169.254.169.254/latest - HTTP error: timeout"
        )

    monkeypatch.setattr(obstore, "list_with_delimiter", no_role)
    with pytest.raises(reshard.ReshardError, match="credentials"):
        reshard.open(store.url("in"))


def test_litter_in_a_bucket_changes_nothing(store, tmp_path):
    source = store.upload(littered(copy_of("ranks-fsdp2", tmp_path)), "in")
    obstore.put(store.client, f"{store.prefix}/out.zarr/.DS_Store", b"Bud1")
    reshard.convert(source, store.url("out.zarr"), packed=True)
    assert_same_tensors(reshard.open(store.url("out.zarr")), expected_tensors("ranks-fsdp2"))


def test_resume_keeps_finished_objects(store, large, monkeypatch):
    monkeypatch.setattr(units, "MIN_UNIT_BYTES", 1 << 20)

    def stop(done, total):
        if done > 0.7 * total:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        reshard.convert(large, store.url("out.zarr"), progress=stop, max_memory="24MiB")
    assert "out.zarr/zarr.json" not in store.paths()
    store.proxy.requests.clear()
    reshard.convert(large, store.url("out.zarr"), resume=True, max_memory="24MiB")
    assert sum(sent for _, _, sent, _ in store.proxy.requests) < 0.6 * LARGE_BYTES
    assert_same_tensors(reshard.open(store.url("out.zarr")), LARGE)


def test_two_uploads_to_one_target_cannot_mix(store, monkeypatch):
    monkeypatch.setattr(lease, "LEASE_SECONDS", 3)
    tried = threading.Event()

    def second_upload(done, total):
        if not tried.is_set():
            tried.set()
            with pytest.raises(reshard.ReshardError, match="Another process is writing"):
                reshard.convert(checkpoint_of("hf-moe"), store.url("out.zarr"))

    reshard.convert(checkpoint_of("hf-llama"), store.url("out.zarr"), progress=second_upload)
    assert_same_tensors(reshard.open(store.url("out.zarr")), expected_tensors("hf-llama"))


def test_refusals(store, large, cli, monkeypatch):
    source = store.upload(checkpoint_of("dcp-hsdp"), "in")
    obstore.delete(store.client, f"{store.prefix}/in/__1_0.distcp")
    before = store.paths()
    for arguments, words in [
        ([source, store.url("out.zarr")], "__1_0.distcp is missing"),
        ([store.url("inn"), store.url("out.zarr")], "does not exist. Did you mean 'in'?"),
        ([large, source, "--to", "zarr"], "already exists"),
        ([large, source, "--to", "zarr", "--overwrite"], "cannot swap"),
        ([large, store.url("out.safetensors"), "--max-memory", "8MiB"], "needs 20.0 MiB of memory"),
        (["s3://no-such-bucket/in", store.url("out.zarr")], "bucket's name"),
    ]:
        outcome = cli("convert", *arguments)
        assert (outcome.status, words in outcome.err, store.paths()) == (2, True, before), outcome.err
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    assert "credentials" in cli("inspect", source).err


def save_then_load(environment, url):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Shard, distribute_tensor

    os.environ.update(environment)
    mesh, weight = init_device_mesh("cpu", (dist.get_world_size(),)), LARGE["a.o_proj.weight"]
    reshard.save({"w": distribute_tensor(weight, mesh, [Shard(0)]), "step": 7}, url)
    state = {"w": distribute_tensor(torch.zeros_like(weight), mesh, [Shard(1)]), "step": 0}
    reshard.load(state, url)
    return state["step"], torch.equal(state["w"].full_tensor(), weight)


def test_save_and_load_from_ranks(store):
    assert run_ranks(2, save_then_load, s3.environment(store.proxy.port), store.url("step_7")) == [(7, True)] * 2


def test_a_save_begins_a_broken_upload_again(store):
    cuts = iter(["cut"] * 2)
    store.proxy.fault = lambda method, path: next(cuts, None) if method == "POST" and "proj" in path else None
    reshard.save(LARGE, store.url("out.zarr"))
    assert next(cuts, None) is None
    assert_same_tensors(reshard.open(store.url("out.zarr")), LARGE)


def test_any_tensor_name_makes_a_key_that_a_copy_on_a_disk_has_too(store, tmp_path):
    names = ["a/b", "100%", "x[0]", "why?", "a b#c", "größe", "a+b", "..", "__x", "a\\b", "{k}", "~*"]
    tensors = {name: torch.tensor([float(number)]) for number, name in enumerate(names)}
    save_file(tensors, tmp_path / "in.safetensors")
    reshard.convert(tmp_path / "in.safetensors", store.url("a b%20[1].zarr"))
    assert_same_tensors(reshard.open(store.url("a b%20[1].zarr")), tensors)
    assert_same_tensors(reshard.open(store.download(tmp_path / "copy") / "a b%20[1].zarr"), tensors)


def test_an_unfinished_upload_is_refused_as_one_of_several_folders(store):
    first, second = (store.upload(checkpoint_of("dcp-hsdp"), name) for name in ("first", "second"))
    obstore.put(store.client, f"{store.prefix}/second/_reshard_unfinished/lease", b"{}")
    with pytest.raises(reshard.ReshardError, match="unfinished"):
        reshard.open(first, also=second)


def test_a_lease_that_cannot_be_read_is_refused(store, large):
    obstore.put(store.client, f"{store.prefix}/out.zarr/_reshard_unfinished/lease", b"{}")
    with pytest.raises(reshard.ReshardError, match="no lease that reshard knows"):
        reshard.convert(large, store.url("out.zarr"))
