"""`drafttree models`, `drafttree pull`, and the short names of models on this machine."""

import json
import re

import pytest
from gguf_families import convert
from gguf_files import write_gguf
from tiny import SHAPES, edited_copy, outcome

from drafttree import LLM, DrafttreeError, SamplingParams
from drafttree.backends.native import NativeOps
from drafttree.formats import ollama_store
from drafttree.formats.installed import full_name
from drafttree.models import load_model, open_checkpoint
from drafttree.models.families import FAMILIES
from drafttree.models.outline import outline

TARGET, PARTNER = "HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(autouse=True)
def home(hub, tmp_path, monkeypatch):
    """A machine with no models."""
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("OLLAMA_MODELS", raising=False)
    monkeypatch.setattr(ollama_store, "SERVICE_STORE", tmp_path / "service")
    return tmp_path


@pytest.fixture
def gguf(checkpoint, tmp_path):
    write_gguf(checkpoint(), tmp_path / "m.gguf")
    return (tmp_path / "m.gguf").read_bytes()


@pytest.fixture
def published(hub, checkpoint):
    hub.publish(TARGET, checkpoint())
    hub.publish(PARTNER, checkpoint(disturb=0.015))


def write(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return path


def cache(hub, name, files, is_main=True):
    """Puts files in the hub's cache, as another program would."""
    root = hub.cache / f"models--{name.replace('/', '--')}"
    for file, data in files.items():
        write(root / "snapshots" / ("a" * 40) / file, data)
    if is_main:
        write(root / "refs/main", b"a" * 40)


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def stocked(hub, home, checkpoint, gguf):
    """Models in every store, and things that are no whole model."""
    whole = files_of(checkpoint())
    cache(hub, TARGET, whole)
    cache(hub, "owner/Old", whole, is_main=False)
    cache(hub, "owner/Other", whole | {"config.json": b'{"model_type": "bert"}'})
    cache(hub, "owner/Partial", {"config.json": whole["config.json"]})
    parts = ["m-Q4_0.gguf", "m-Q8_0.gguf", "mmproj-F16.gguf", "m-F16-00001-of-00002.gguf"]
    cache(hub, "owner/Tiny-GGUF", dict.fromkeys(parts, gguf))

    write(home / f".ollama/models/blobs/sha256-{'b' * 64}", gguf)
    manifest = {"layers": [{"mediaType": "application/vnd.ollama.image.model", "digest": f"sha256:{'b' * 64}"}]}
    library = home / ".ollama/models/manifests/registry.ollama.ai/library"
    for name in ("smollm2/1.7b", "llama/latest"):
        write(library / name, json.dumps(manifest).encode())
    write(library / "damaged/latest", b"{")

    write(home / ".lmstudio/models/maker/Studio-GGUF/studio-Q6_K.gguf", gguf)
    write(home / ".lmstudio/settings.json", json.dumps({"downloadsFolder": str(home / "moved")}).encode())
    write(home / "moved/maker/Tiny-GGUF/tiny-Q8_0.gguf", gguf[:100])


def test_the_list(call, hub, home, stocked, gguf):
    text, notes = call("models")
    rows = [re.split("  +", line) for line in text.splitlines()]
    assert [(name, *rest) for name, _, *rest in rows[1:]] == [
        ("SmolLM2-360M-Instruct", "hub", "yes", "SmolLM2-135M-Instruct"),
        ("Old", "hub", "yes", "-"),
        ("Other", "hub", "no", "-"),
        ("Tiny:Q4_0", "hub", "yes", "-"),
        ("owner/Tiny-GGUF:Q8_0", "hub", "yes", "-"),
        ("llama", "Ollama", "yes", "-"),
        ("smollm2:1.7b", "Ollama", "yes", "SmolLM2-135M-Instruct"),
        ("Studio:Q6_K", "LM Studio", "yes", "-"),
        (str(home / "moved/maker/Tiny-GGUF/tiny-Q8_0.gguf"), "LM Studio", "no", "-"),
    ]
    assert "says why" in notes
    records = json.loads(call("models", "--json")[0])
    assert [full_name(record["short_name"]) for record in records] == [record["name"] for record in records]
    assert records[3]["size_bytes"] == len(gguf)
    assert "'bert'" in records[2]["problem"] and "truncated" in records[-1]["problem"]
    assert not hub.requests


def test_an_empty_machine_says_how_to_begin(call):
    text, notes = call("models")
    assert not text and "drafttree pull" in notes


def test_short_names(hub, home, stocked, llm, monkeypatch):
    studio = str(home / ".lmstudio/models/maker/Studio-GGUF/studio-Q6_K.gguf")
    names = {
        **dict.fromkeys(["smollm2-360m-instruct", "SmolLM2-360M"], TARGET),
        **dict.fromkeys(["tiny:q4_0", "Tiny-GGUF:Q4_0", "m-Q4_0"], "owner/Tiny-GGUF:Q4_0"),
        **dict.fromkeys(["smollm2", "smollm2:1.7b"], "ollama:smollm2:1.7b"),
        **dict.fromkeys(["llama", "llama:latest"], "ollama:llama:latest"),
        **dict.fromkeys(["studio", "studio-q6_k"], studio),
        **{name: name for name in ("gpt2", "Partial", "someone/Old", "smollm2:360m")},
    }
    assert {name: full_name(name) for name in names} == names

    params = SamplingParams(seed=0, max_tokens=8)
    assert outcome(LLM("llama", "studio").generate("Hi", params)) == outcome(llm.generate("Hi", params))
    with pytest.raises(DrafttreeError, match=r"short name of 2 models here; give one of: owner/Tiny-GGUF:Q8_0, /"):
        LLM("tiny:q8_0")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(DrafttreeError, match="On this machine: SmolLM2-360M-Instruct"):
        LLM("smolm2-360m-instruct")
    with pytest.raises(DrafttreeError, match="`drafttree models` lists"):
        LLM("qwen3:4b")

    monkeypatch.chdir(home)
    (home / "llama").mkdir()
    assert full_name("llama") == "llama"


def test_a_hub_name_without_an_owner_keeps_its_meaning(hub, checkpoint):
    for name in ("gpt2", "someone/gpt2"):
        cache(hub, name, files_of(checkpoint()))
    assert full_name("gpt2") == "gpt2"


@pytest.mark.parametrize("family", sorted({"llama", *SHAPES} & set(FAMILIES)))
def test_an_outline_has_the_sizes_of_the_loaded_model(checkpoint, family, monkeypatch):
    files, ops, held = open_checkpoint(checkpoint(family)), NativeOps(1), []
    weight = ops.weight
    ops.weight = lambda tensor, format, bias=None: (
        held.append(ops.weight_bytes(tensor, format)) or weight(tensor, format, bias)
    )
    loaded = load_model(files, ops, "int8")
    monkeypatch.setattr("numpy.memmap", None)  # No weight is read.
    model, weight_bytes = outline(files, "int8")
    assert weight_bytes == sum(held)
    for size in ("pass_bytes", "token_bytes", "state_bytes", "window", "max_context", "max_source"):
        assert getattr(model, size) == getattr(loaded, size)


@pytest.mark.parametrize("family", ["granitemoehybrid", "qwen3_5_moe_text", "gemma4_text", "lfm2", "gpt_oss"])
def test_a_gguf_file_has_the_outline_of_its_checkpoint(checkpoint, family, tmp_path):
    folder = checkpoint(family)
    ours, theirs = (outline(open_checkpoint(path)).model for path in (folder, convert(folder, tmp_path / "m.gguf")))
    assert (ours.pass_weights, ours.state_bytes) == (theirs.pass_weights, theirs.state_bytes)


def test_one_model_on_the_hub_is_described_without_its_weights(call, hub, published):
    remote = json.loads(call("models", TARGET, "--json")[0])
    assert (remote["runs_on"], remote["drafter"], remote["is_downloaded"]) == ("kernels", PARTNER, False)
    assert remote["drafter_bytes"] < remote["weight_bytes"]
    assert (
        json.loads(call("models", TARGET, "--json", "--weights", "int8")[0])["weight_bytes"] == remote["drafter_bytes"]
    )
    assert not any(file.endswith(".safetensors") for file in hub.downloads)
    assert not call("models")[0]

    call("pull", TARGET)
    local = json.loads(call("models", "smollm2-360m", "--json")[0])
    assert local == remote | {"is_downloaded": True, "free_bytes": local["free_bytes"]}
    text = call("models", "smollm2-360m")[0]
    assert f"Drafter  {PARTNER}\n" in text and re.search(r"^Memory +[\d.]+ .B, of .* free$", text, re.MULTILINE)


def test_a_head_beside_a_gguf_file_on_the_hub_is_found(call, hub, gguf, tmp_path):
    (tmp_path / "empty").mkdir()
    hub.publish("owner/m-GGUF", tmp_path / "empty", {"m-Q8_0.gguf": gguf, "mtp-m-Q8_0.gguf": gguf})
    assert json.loads(call("models", "owner/m-GGUF", "--json")[0])["drafter"] == "owner/m-GGUF:mtp-m-Q8_0.gguf"
    hub.range_status = 416
    assert "header of owner/m-GGUF cannot be read" in call("models", "owner/m-GGUF", status=2)[1]
    assert not hub.downloads


def test_a_model_outside_our_families(call, checkpoint, tmp_path):
    assert "transformers" in call("models", checkpoint("gpt_neox"))[0]
    unknown = edited_copy(checkpoint(), tmp_path / "unknown", model_type="novel")
    assert "model_type='novel'" in call("models", unknown, status=2)[1]


def test_pull_leaves_nothing_to_download(call, hub, published):
    assert "drafttree chat SmolLM2-360M-Instruct\n" in call("pull", TARGET)[0]
    hub.clear_log()
    assert str(LLM("SmolLM2-360M-Instruct")).startswith(f"{TARGET}, drafted by {PARTNER}")
    assert not hub.requests


def test_pull_goes_on_without_a_drafter_only_if_it_chose_it(call, hub, checkpoint):
    hub.publish(TARGET, checkpoint())
    text, notes = call("pull", TARGET)
    assert "Drafter  none" in text and f"without the drafter {PARTNER}" in notes
    assert "owner/missing" in call("pull", TARGET, "--draft", "owner/missing", status=2)[1]


def test_pull_refuses_what_cannot_fit(call, hub, published, monkeypatch):
    monkeypatch.setattr(NativeOps, "free_bytes", lambda self: 1000)
    assert "of memory is free" in call("pull", TARGET, status=2)[1]
    assert "model.safetensors" not in hub.downloads
