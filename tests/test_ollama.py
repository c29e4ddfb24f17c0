"""Models from stores that are laid out as Ollama's."""

import hashlib
import json
import re

import pytest
from gguf_files import write_gguf
from tiny import outcome

from drafttree import LLM, DrafttreeError, SamplingParams
from drafttree.formats import ollama_store
from drafttree.models import open_checkpoint
from drafttree.models.partners import find_partner

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

LIBRARY = "registry.ollama.ai/library"
CHAT = [{"role": "user", "content": "Hi"}]


@pytest.fixture
def weights(checkpoint, tmp_path):
    def make(**change):
        write_gguf(checkpoint(), tmp_path / "m.gguf", change=change)
        return (tmp_path / "m.gguf").read_bytes()

    return make


@pytest.fixture
def pull(weights, tmp_path, monkeypatch):
    """Writes a model into a store, and returns its manifest. A layer of None is left out."""
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("OLLAMA_MODELS", raising=False)
    monkeypatch.setattr(ollama_store, "SERVICE_STORE", tmp_path / "service")

    def pull(name=f"{LIBRARY}/tiny/latest", store=".ollama/models", config=None, **layers):
        def blob(kind, content):
            data = content if isinstance(content, bytes) else json.dumps(content).encode()
            digest = hashlib.sha256(data).hexdigest()
            (tmp_path / store / f"blobs/sha256-{digest}").write_bytes(data)
            return {"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{digest}"}

        manifest = tmp_path / store / "manifests" / name
        for folder in (manifest.parent, tmp_path / store / "blobs"):
            folder.mkdir(parents=True, exist_ok=True)
        listed = [blob(kind, data) for kind, data in ({"model": weights()} | layers).items() if data is not None]
        manifest.write_text(json.dumps({"config": blob("config", config or {}), "layers": listed or None}))
        return manifest

    return pull


def test_target_and_drafter(pull, llm):
    pull(template=b"{{ .Prompt }}", license=b"MIT", projector=b"GGUF")
    params = SamplingParams(seed=0, max_tokens=8)
    found = LLM("ollama:tiny", "ollama:tiny")
    assert found._runtime.resources.drafter
    assert outcome(found.generate(CHAT, params)) == outcome(llm.generate(CHAT, params))


def test_names_take_defaults_in_any_case_and_an_unknown_one_lists_the_rest(pull):
    for path in (f"{LIBRARY}/tiny/latest", f"{LIBRARY}/tiny/1B", "registry.ollama.ai/me/tiny/latest", "hf.co/O/R/Q8_0"):
        pull(path)
    names = {
        "Ollama:TINY": "tiny:latest",
        "ollama:library/tiny:1b": "tiny:1B",
        f"ollama:https://{LIBRARY}/tiny": "tiny:latest",
        "ollama:me/tiny": "me/tiny:latest",
        "ollama:hf.co/o/r:q8_0": "hf.co/O/R:Q8_0",
    }
    assert [open_checkpoint(name).name for name in names] == [f"ollama:{name}" for name in names.values()]
    with pytest.raises(
        DrafttreeError, match=r"pull tiny:7b.* has: hf.co/O/R:Q8_0, me/tiny:latest, tiny:1B, tiny:latest"
    ):
        LLM("ollama:tiny:7b")
    for name in ("ollama:", "ollama:../tiny", "ollama:tiny:"):
        with pytest.raises(DrafttreeError, match="not a name of Ollama's"):
            LLM(name)
    with pytest.raises(DrafttreeError, match="revision is 'main'"):
        LLM("ollama:tiny", revision="main")


def test_the_order_of_the_stores(pull, tmp_path, monkeypatch):
    for store in ("service", ".ollama/models"):
        pull(store=store)
        assert open_checkpoint("ollama:tiny").folder == tmp_path / store / "blobs"
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "chosen"))
    with pytest.raises(DrafttreeError, match=r"no model tiny:latest in \S*chosen;"):
        LLM("ollama:tiny")
    pull(store="chosen")
    assert open_checkpoint("ollama:tiny").folder == tmp_path / "chosen/blobs"


def test_parameters_are_defaults(pull, llm):
    same = {"temperature": 0.6, "top_k": 20, "top_p": 0.9, "min_p": 0.01, "seed": 3}
    pull(params={**same, "repeat_penalty": 1.3, "num_predict": 12, "typical_p": 1})
    params = SamplingParams(**same, repetition_penalty=1.3, max_tokens=12)
    found = LLM("ollama:tiny")
    assert found._runtime.intake.defaults.fill(SamplingParams()) == params
    assert outcome(found.generate(CHAT)) == outcome(llm.generate(CHAT, params))
    assert len(found.generate(CHAT, SamplingParams(max_tokens=2)).token_ids) == 2


def test_stops_end_the_answer_whether_text_or_control_token(pull, llm):
    pull(params={"stop": ["<s>", "aa"], "num_predict": -1})
    found = LLM("ollama:tiny")
    for token in (1, *llm.encode("a")):
        result = found.generate(CHAT, SamplingParams(logit_bias={token: 100.0}, max_tokens=9))
        assert (result.text, result.finish_reason) == ("", "stop")


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        (
            {"params": {"num_ctx": 4096, "top_k": 5, "presence_penalty": 1.5}},
            "without num_ctx=4096, presence_penalty=1.5,",
        ),
        ({"system": b"You are Mario."}, "system message .* 'You are Mario.'"),
        ({"messages": CHAT}, "example messages"),
    ],
)
def test_what_is_not_applied_is_named(pull, layers, message):
    pull(**layers)
    with pytest.warns(UserWarning, match=message):
        LLM("ollama:tiny")


def test_a_system_message_that_the_template_has_needs_no_warning(pull, weights):
    pull(model=weights(**{"tokenizer.chat_template": "Be kind. {{ messages[0].content }}"}), system=b"Be kind.\n")
    assert LLM("ollama:tiny").has_chat_template


def test_a_file_without_a_template_gets_a_remedy(pull, weights):
    pull(model=weights(**{"tokenizer.chat_template": None}), template=b"{{ .Prompt }}")
    with pytest.warns(UserWarning, match="no Jinja chat template.*from the hub"):
        assert not LLM("ollama:tiny").has_chat_template


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ({"model": None, "tensor": b"x"}, "separate tensors"),
        ({"model": None, "config": {"remote_host": "https://ollama.com"}}, "cloud model"),
        ({"model": None}, "names no weights.*ollama pull tiny:latest"),
        ({"model": b"GGUF"}, "truncated or damaged.*ollama rm tiny:latest"),
        ({"adapter": b"GGUF"}, "LoRA adapter.*sha256-"),
        ({"params": b"{"}, "not valid JSON.*ollama rm"),
        ({"params": {"top_p": 7}}, "parameters of ollama:tiny:latest: top_p is 7"),
    ],
)
def test_what_cannot_run_is_refused(pull, layers, message):
    pull(**layers)
    with pytest.raises(DrafttreeError, match=message):
        LLM("ollama:tiny")


@pytest.mark.parametrize(
    "text", ["", "[]", "{}", '{"layers": [3]}', '{"layers": [{"mediaType": "model", "digest": "sha256:../../x"}]}']
)
def test_a_damaged_manifest(pull, text):
    manifest = pull()
    manifest.write_text(text)
    with pytest.raises(DrafttreeError, match=f"{re.escape(str(manifest))}.*ollama pull tiny:latest"):
        LLM("ollama:tiny")


@pytest.mark.parametrize("kind", ["model", "params"])
def test_a_missing_blob(pull, kind):
    pull(params={"top_k": 5})
    ollama_store.find_model("ollama:tiny").layers[kind].unlink()
    with pytest.raises(DrafttreeError, match=f"lacks its {kind} layer.*ollama pull"):
        LLM("ollama:tiny")


@pytest.mark.parametrize(
    ("name", "partner"),
    [
        ("smollm2:1.7b", "HuggingFaceTB/SmolLM2-135M-Instruct"),
        ("llama3.1:8b-text-q4_0", "unsloth/Llama-3.2-1B"),
        ("qwen2.5-coder:7b", "Qwen/Qwen2.5-Coder-0.5B-Instruct"),
        ("smollm2:135m", None),
    ],
)
def test_the_usual_partner(pull, name, partner):
    pull(f"{LIBRARY}/{name.replace(':', '/')}")
    assert find_partner(open_checkpoint(f"ollama:{name}")) == partner


def test_the_command_line(pull, run):
    pull(params={"num_ctx": 4096})
    _, errors = run("generate", "Hi", "--model", "ollama:tiny", "--draft", "ollama:tiny", "--max-tokens", "3")
    assert errors.count("without num_ctx=4096") == 1
