"""Names of models on the hub: tags, URLs, and what the caches can answer alone."""

import shutil

import pytest
from gguf_files import write_gguf
from tiny import outcome

from drafttree import LLM, DrafttreeError, SamplingParams
from drafttree.formats.gguf_tags import model_files, pick_file, tag_of
from drafttree.formats.hub_names import HubName, parse_hub_name
from drafttree.models import open_checkpoint
from drafttree.models.partners import find_partner

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

NAME = "owner/tiny-GGUF"
COMMIT = "a" * 40
LISTING = [
    "README.md",
    "dflash-m-Q4_K_M.gguf",
    "dspark-m-Q4_K_M.gguf",
    "eagle3-m-Q4_K_M.gguf",
    "imatrix.gguf",
    "m-BF16.gguf",
    "m-F16.gguf",
    "m-Q6_K_L.gguf",
    "m-UD-Q4_K_XL.gguf",
    "m.q8_0.gguf",
    "mmproj-Q5_0.gguf",
    "mtp-m-Q4_K_M.gguf",
    "split/m-Q4_K_M-00002-of-00002.gguf",
    "split/m-Q4_K_M-00001-of-00002.gguf",
]


@pytest.mark.parametrize(
    ("tag", "file"),
    [
        *[(tag, "split/m-Q4_K_M-00001-of-00002.gguf") for tag in ("", "latest", "Q4_K_M", "q4_k_m")],
        ("Q8_0", "m.q8_0.gguf"),
        ("Q4_K_XL", "m-UD-Q4_K_XL.gguf"),
        ("F16", "m-BF16.gguf"),
        *[(tag, None) for tag in ("Q6_K", "Q5_0", "Q8.0", "imatrix")],
    ],
)
def test_a_tag_picks_the_file_that_llama_cpp_would(tag, file):
    assert pick_file(LISTING, tag) == file


def test_without_q4_k_m_the_default_is_q8_0_and_then_the_first():
    assert [pick_file(LISTING[:end]) for end in (-2, 9, 5)] == ["m.q8_0.gguf", "m-BF16.gguf", None]


def test_the_tag_that_is_shown_for_a_file_picks_that_file():
    tags = [tag_of(file, LISTING) for file in model_files(LISTING)]
    assert tags == ["BF16", "m-F16.gguf", "Q6_K_L", "UD-Q4_K_XL", "q8_0", "Q4_K_M"]


@pytest.mark.parametrize(
    ("text", "fields"),
    [
        ("hf.co/o/r", {}),
        ("https://www.HuggingFace.co/o/r/?library=transformers#use", {}),
        ("huggingface.co/o/r:Q8_0", {"tag": "Q8_0"}),
        ("hf.co/o/r:q/m.gguf", {"file": "q/m.gguf"}),
        ("https://huggingface.co/o/r/tree/main", {}),
        ("https://huggingface.co/o/r/tree/v2/Q8_0", {"revision": "v2", "folder": "Q8_0/"}),
        ("https://huggingface.co/o/r/tree/refs%2Fpr%2F3", {"revision": "refs/pr/3"}),
        ("https://huggingface.co/o/r/blob/refs/pr/3/m.gguf", {"revision": "refs/pr/3", "file": "m.gguf"}),
        ("https://huggingface.co/o/r/blob/main/model.safetensors", {}),
        (f"https://hf.co/o/r/resolve/{COMMIT}/q/m%201.gguf?download=true", {"revision": COMMIT, "file": "q/m 1.gguf"}),
    ],
)
def test_urls(text, fields):
    assert parse_hub_name(text) == HubName("o/r", **fields)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("https://example.org/m.gguf", "not on huggingface.co"),
        ("https://huggingface.co/datasets/o", "not a model's page"),
        ("https://huggingface.co/o/r/discussions/3", "not a model's page"),
        ("https://huggingface.co/o/r/blob/v1/onnx/model.onnx", "not a GGUF file"),
        ("https://huggingface.co/o/r/blob/v1/%2E%2E/m.gguf", "not a path inside o/r"),
        ("https://huggingface.co/o/r/tree/v2", "'v2', but revision is 'v1'"),
        ("o/r:../m.gguf", "not a path inside o/r"),
        ("o/r:Q4 K", "neither a tag nor a GGUF file"),
    ],
)
def test_bad_names(text, message):
    with pytest.raises(DrafttreeError, match=message):
        parse_hub_name(text, "v1")


@pytest.fixture(scope="module")
def remote(checkpoint, tmp_path_factory):
    folder = tmp_path_factory.mktemp("remote")
    (folder / "big").mkdir()
    for file in ("m-Q4_K_M.gguf", "m-Q8_0.gguf"):
        write_gguf(checkpoint(), folder / file, change={"general.name": file})
    write_gguf(checkpoint(), folder / "big/m-BF16.gguf", split_max_tensors=12)
    (folder / "mmproj-F16.gguf").write_text("Not a model.")
    shutil.copy(checkpoint() / "config.json", folder)
    return folder


def file_of(name, revision=None):
    return open_checkpoint(name, revision).vocabulary.path.name


def go_offline(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


PARTS = ["big/m-BF16-00001-of-00002.gguf", "big/m-BF16-00002-of-00002.gguf"]


@pytest.mark.parametrize(
    ("name", "files"),
    [
        (NAME, ["m-Q4_K_M.gguf"]),
        (f"hf.co/{NAME}:q8_0", ["m-Q8_0.gguf"]),
        (f"{NAME}:BF16", PARTS),
        (f"{NAME}:{PARTS[1]}", PARTS),
        (f"https://huggingface.co/{NAME}/tree/main/big", PARTS),
        (f"https://huggingface.co/{NAME}/resolve/main/m-Q8_0.gguf?download=true", ["m-Q8_0.gguf"]),
    ],
)
def test_a_name_downloads_its_files_once_for_target_and_drafter(hub, remote, llm, name, files):
    hub.publish(NAME, remote)
    params = SamplingParams(seed=0, max_tokens=8)
    assert outcome(LLM(name).generate("Hi", params)) == outcome(llm.generate("Hi", params))
    assert sorted(hub.downloads) == files
    hub.clear_log()
    assert LLM(name, name)._runtime.resources.drafter
    assert hub.requests == []


def test_a_repository_with_both_formats_means_its_safetensors(hub, remote, checkpoint):
    hub.publish(NAME, checkpoint(), {"m-Q8_0.gguf": (remote / "m-Q8_0.gguf").read_bytes()})
    assert open_checkpoint(f"{NAME}:Q8_0").is_gguf
    assert not open_checkpoint(NAME).is_gguf


def test_a_url_names_a_revision_and_finds_the_usual_partner(hub, checkpoint):
    name = "owner/SmolLM2-360M-Instruct"
    commit = hub.publish(name, checkpoint(), branch="v2")
    found = open_checkpoint(f"https://huggingface.co/{name}/tree/v2")
    assert (found.folder.name, find_partner(found)) == (commit, "HuggingFaceTB/SmolLM2-135M-Instruct")


def test_a_name_that_means_no_file_lists_those_that_do(hub, remote, checkpoint, monkeypatch):
    hub.publish(NAME, remote)
    hub.publish("owner/tiny", checkpoint())
    with pytest.raises(DrafttreeError, match=r"tag Q5_K_M; .*: BF16, Q4_K_M, Q8_0\.$"):
        LLM(f"{NAME}:Q5_K_M")
    with pytest.raises(DrafttreeError, match="give just owner/tiny"):
        LLM("owner/tiny:Q4_K_M")
    file_of(f"{NAME}:Q8_0")
    go_offline(monkeypatch)
    with pytest.raises(DrafttreeError, match=r"HF_HUB_OFFLINE.* The cache has: Q8_0\.$"):
        LLM(f"{NAME}:Q4_K_M")


def test_another_cached_file_stands_in_for_the_default_only_offline(hub, remote):
    hub.publish(NAME, remote)
    file_of(f"{NAME}:Q8_0")
    hub.outage = "drops"
    with pytest.warns(UserWarning, match="Loading m-Q8_0.gguf, as the usual file"):
        assert file_of(NAME) == "m-Q8_0.gguf"
    hub.outage = None
    assert file_of(NAME) == "m-Q4_K_M.gguf"


def test_only_a_named_branch_updates_a_cached_file(hub, remote):
    old = hub.publish(NAME, remote)
    file_of(NAME)
    new = hub.publish(NAME, remote)
    commits = [open_checkpoint(NAME, revision).folder.name for revision in (None, "main", None, old)]
    assert commits == [old, new, new, old]


def test_offline_a_file_of_an_earlier_commit_is_used(hub, remote, monkeypatch):
    old = hub.publish(NAME, remote)
    file_of(f"{NAME}:Q8_0")
    hub.publish(NAME, remote)
    file_of(NAME)
    go_offline(monkeypatch)
    with pytest.warns(UserWarning, match=f"cached commit {old:.7}"):
        assert file_of(f"{NAME}:Q8_0") == "m-Q8_0.gguf"


@pytest.mark.parametrize("own_cache", [False, True])
def test_files_that_llama_cpp_downloaded_are_not_downloaded_again(hub, remote, tmp_path, monkeypatch, own_cache):
    commit = hub.publish(NAME, remote)
    cache = tmp_path / "llama" if own_cache else hub.cache
    if own_cache:
        monkeypatch.setenv("LLAMA_CACHE", str(cache))
    root = cache / "models--owner--tiny-GGUF"
    for folder in ("refs", "blobs", f"snapshots/{commit}"):
        (root / folder).mkdir(parents=True)
    (root / "refs/main").write_text(commit)
    shutil.copy(remote / "m-Q4_K_M.gguf", root / "blobs/hash")
    (root / f"snapshots/{commit}/m-Q4_K_M.gguf").symlink_to("../../blobs/hash")
    assert file_of(f"{NAME}:q4_k_m") == file_of(f"{NAME}:m-Q4_K_M.gguf") == "m-Q4_K_M.gguf"
    assert hub.requests == []
    assert file_of(NAME) == file_of(NAME, "main") == "m-Q4_K_M.gguf"
    assert hub.downloads == hub.ranges == []
    go_offline(monkeypatch)
    assert file_of(NAME) == "m-Q4_K_M.gguf"
