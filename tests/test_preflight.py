"""Models that cannot run or cannot fit are refused, with what would work, before their weights are downloaded."""

import re
import shutil

import numpy as np
import pytest
import torch
from gguf_files import WIDE, Type, write_gguf
from rich.filesize import decimal
from safetensors.torch import load_file, save_file

from drafttree import LLM, DrafttreeError
from drafttree.backends.native import NativeOps
from drafttree.backends.torch.ops import TorchOps
from drafttree.models import admit_model, open_checkpoint

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

NAME, WEIGHTS = "owner/tiny", "model.safetensors"
TERNARY = {"odd.weight": (np.zeros((1, 54), np.uint8), Type.TQ1_0)}


@pytest.fixture
def free(monkeypatch):
    def set_free(size_bytes):
        for ops in (NativeOps, TorchOps):
            monkeypatch.setattr(ops, "free_bytes", lambda self: int(size_bytes))

    return set_free


@pytest.fixture(scope="module")
def quantizations(checkpoint, tmp_path_factory):
    folder = tmp_path_factory.mktemp("quantizations")
    for tag in ("BF16", "Q8_0", "Q4_0"):
        write_gguf(checkpoint(**WIDE), folder / f"m-{tag}.gguf", [tag.lower()])
    write_gguf(checkpoint(**WIDE), folder / "m-TQ1_0.gguf", ["q4_0"], extra=TERNARY)
    return folder


def weights_downloaded(hub):
    return [file for file in hub.downloads if file.endswith((".gguf", ".safetensors"))]


def with_tensors(folder, target, tensors):
    shutil.copytree(folder, target)
    save_file(load_file(folder / WEIGHTS) | tensors, target / WEIGHTS)
    return target


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"change": {"general.architecture": "bloom"}}, "architecture='bloom'"),
        ({"change": {"llama.rope.scaling.type": "spiral"}}, "spiral"),
        ({"change": {"tokenizer.ggml.pre": "parrot"}}, "parrot"),
        ({"extra": TERNARY, "split_max_tensors": 12}, "00002-of-00002.gguf stores 'odd.weight' as TQ1_0.*Q4_K_M"),
    ],
)
def test_a_gguf_file_is_refused_by_its_header(hub, checkpoint, tmp_path, options, message):
    write_gguf(checkpoint(**WIDE), tmp_path / "m.gguf", **options)
    hub.publish(NAME, tmp_path)
    with pytest.raises(DrafttreeError, match=message):
        LLM(NAME)
    assert hub.downloads == []
    assert sum(size for _, size in hub.ranges) < sum(path.stat().st_size for path in tmp_path.glob("*.gguf")) / 4


def test_a_long_header_and_settings_in_tensors_are_read_from_the_hub(hub, checkpoint, tmp_path):
    factors = {"rope_freqs.weight": (np.full(32, 2, np.float32), Type.F32)}
    write_gguf(checkpoint(**WIDE), tmp_path / "m.gguf", change={"general.tags": ["word"] * 50_000}, extra=factors)
    hub.publish(NAME, tmp_path)
    seen = []
    loaded = open_checkpoint(NAME, admit=lambda found: seen.append((found.config, list(hub.downloads))))
    assert seen == [(loaded.config, [])]
    assert len(hub.ranges) < 8


def test_a_gguf_refusal_names_the_quantizations_that_would_run(hub, quantizations, free):
    hub.publish(NAME, quantizations)

    def suggested(tag, message):
        with pytest.raises(DrafttreeError, match=message) as caught:
            LLM(f"{NAME}:{tag}")
        return re.findall(rf"{NAME}:(\w+) \(", str(caught.value))

    assert suggested("TQ1_0", "as TQ1_0") == ["Q4_0", "Q8_0", "BF16"]
    free((quantizations / "m-Q8_0.gguf").stat().st_size)
    assert suggested("BF16", "memory is free") == ["Q8_0", "Q4_0"]
    free(1000)
    assert suggested("BF16", "use a smaller model") == []
    assert hub.downloads == []


@pytest.mark.parametrize("status", [200, 501])
def test_a_mirror_that_serves_no_ranges_still_works(hub, quantizations, free, status):
    hub.publish(NAME, quantizations)
    hub.range_status = status
    with pytest.warns(UserWarning, match=f"before checking.*answered {status}"):
        LLM(f"{NAME}:Q8_0")
    free(1000)
    with pytest.warns(UserWarning, match="before checking"), pytest.raises(DrafttreeError, match="memory is free"):
        LLM(f"{NAME}:Q4_0")


@pytest.mark.parametrize(("fraction", "fitting"), [(0.6, ["int8", "int4"]), (0.4, ["int4"]), (0.2, [])])
def test_a_refusal_of_safetensors_names_the_formats_that_fit(hub, checkpoint, free, fraction, fitting):
    folder = checkpoint(**WIDE, shard="600KB")
    hub.publish(NAME, folder)
    free(fraction * sum(path.stat().st_size for path in folder.glob("*.safetensors")))
    for name in (NAME, folder):
        with pytest.raises(DrafttreeError, match="memory is free") as caught:
            LLM(name, backend="native")
        assert re.findall(r"weights='(\w+)'", str(caught.value)) == fitting
    assert weights_downloaded(hub) == []
    for format in fitting:
        LLM(NAME, weights=format)


@pytest.mark.parametrize("pattern", ["families.llama.Llama.ignored", "memory.MAPPED"])
def test_tensors_that_are_not_loaded_do_not_count(hub, checkpoint, tmp_path, free, monkeypatch, pattern):
    hub.publish(NAME, with_tensors(checkpoint(), tmp_path / "m", {"tower.weight": torch.zeros(512, 512)}))
    free((checkpoint() / WEIGHTS).stat().st_size)

    def fetch():
        open_checkpoint(NAME, admit=lambda found: admit_model(found, NativeOps(1)))

    with pytest.raises(DrafttreeError, match="memory is free"):
        fetch()
    monkeypatch.setattr(f"drafttree.models.{pattern}", "^tower")
    fetch()
    assert weights_downloaded(hub) == [WEIGHTS]


def test_the_copy_of_a_tied_embedding_does_not_count(checkpoint, tmp_path, free):
    folder = checkpoint(tie_word_embeddings=True)
    copy = {"lm_head.weight": load_file(folder / WEIGHTS)["model.embed_tokens.weight"]}
    free((folder / WEIGHTS).stat().st_size)
    LLM(with_tensors(folder, tmp_path / "m", copy), backend="native")


def test_other_refusals_that_precede_the_download(hub, checkpoint, tmp_path):
    hub.publish(NAME, with_tensors(checkpoint(), tmp_path / "m", {"codes": torch.zeros(4, dtype=torch.int8)}))
    with pytest.raises(DrafttreeError, match="stores codes as i8"):
        LLM(NAME)
    hub.publish(NAME, checkpoint("olmo2"))
    with pytest.raises(DrafttreeError, match="transformers runs, weights is 'int8'"):
        LLM(NAME, weights="int8")
    assert weights_downloaded(hub) == []


def test_a_drafter_that_cannot_fit_is_not_downloaded(hub, checkpoint, free):
    hub.publish(NAME, checkpoint(**WIDE))
    free((checkpoint() / WEIGHTS).stat().st_size)
    with pytest.raises(DrafttreeError, match=f"{NAME} needs .* smaller drafter"):
        LLM(checkpoint(), NAME, backend="native")
    assert weights_downloaded(hub) == []


def test_a_fall_back_to_transformers_is_announced_once_or_refused(hub, checkpoint, tmp_path, free):
    folder = checkpoint("olmo2")
    size = sum(tensor.nbytes for tensor in load_file(folder / WEIGHTS).values())
    unused = {"vision_tower.weight": torch.zeros(64, 64, dtype=torch.bfloat16)}
    hub.publish(NAME, with_tensors(folder, tmp_path / "m", unused))
    free(size - 1)
    with pytest.raises(DrafttreeError, match=f"needs {decimal(size)} .* transformers"):
        LLM(NAME, device="cpu")
    assert weights_downloaded(hub) == []
    free(size)
    for _ in ("downloaded", "cached"):
        with pytest.warns(
            UserWarning, match=f"olmo2, and runs through transformers.* {decimal(size)} in bf16"
        ) as caught:
            LLM(NAME, device="cpu")
        assert sum("through transformers" in str(warning.message) for warning in caught) == 1


def test_headers_are_read_with_the_http_library_of_older_clients(hub, quantizations, monkeypatch):
    monkeypatch.setattr("huggingface_hub.utils.get_session", pytest.importorskip("requests").Session)
    hub.publish(NAME, quantizations)
    with pytest.raises(DrafttreeError, match=f"as TQ1_0.*use {NAME}:Q4_0"):
        LLM(f"{NAME}:TQ1_0")
