"""Every parser that we wrote, on seeded mutations of good input. Each either works or raises DrafttreeError."""

import copy
import json
import random
import shutil
import warnings
from pathlib import Path

import gguf
import pytest
from gguf_files import write_gguf
from test_files import FORMS
from tiny import FUZZ

from drafttree import LLM, DrafttreeError, SamplingParams, Speculation
from drafttree.bench.methods import parse_methods
from drafttree.formats.calibration import read_calibration
from drafttree.formats.journal import Journal
from drafttree.formats.prompts import read_corpus, read_prompts
from drafttree.formats.results import open_results
from drafttree.server.apis.chat import ChatBody
from drafttree.server.apis.completions import CompletionBody
from drafttree.server.bodies import parse_body
from drafttree.server.failure import Failure

SAMPLES = Path(__file__).parent / "samples"
PIECES = [
    *(bytes([byte]) for byte in b'{}[]",;:=x\\\t\r\n\0\xff19-'),
    b"\xef\xbb\xbf",
    b"[" * 2000,
    b"9" * 5000,
    b"null",
]
VALUES = [
    None,
    True,
    -1,
    0,
    3,
    2**70,
    0.5,
    float("nan"),
    float("inf"),
    "",
    "x",
    "\ud800",
    [],
    [None],
    [[1]],
    {},
    {"a": []},
]
BRIEF = SamplingParams(max_tokens=3, seed=0)
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
CHAT = [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}, {"role": "assistant", "tool_calls": [CALL]}]
CHAT += [{"role": "tool", "tool_call_id": "1", "content": "x"}]
SCHEMA = {"type": "object", "properties": {"a": {"enum": [1, "b"]}}, "required": ["a"]}
STRUCTURE = {"response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": SCHEMA}}}
STRUCTURE |= {"tools": [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}], "tool_choice": "auto"}


def mutated_bytes(rng, data, end=None):
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        at, piece = rng.randrange((end or len(data)) + 1), rng.choice([b"", rng.randbytes(1), rng.choice(PIECES)])
        data[at : at + (len(piece) if end else rng.choice([0, 1, 1, 8]))] = piece
    return bytes(data)


def mutated_json(rng, value):
    """One part, at any depth, is removed or replaced."""
    root = parent = copy.deepcopy(value)
    while True:
        key = rng.choice(list(parent) if isinstance(parent, dict) else range(len(parent)))
        if not (isinstance(parent[key], dict | list) and parent[key] and rng.random() < 0.75):
            break
        parent = parent[key]
    if rng.random() < 0.15:
        del parent[key]
    else:
        parent[key] = rng.choice(VALUES)
    return root


def fuzz(count, make, parse, errors=DrafttreeError):
    """Some inputs must pass and some must be refused, or the mutations would be testing nothing."""
    rng, refused = random.Random(0), 0
    for _ in range(count * FUZZ):
        given = make(rng)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                parse(given)
        except errors:
            refused += 1
        except Exception as error:
            raise AssertionError(f"{error!r:.200} on {given!r:.1500}") from error
    assert 0 < refused < count * FUZZ


def saved(path, data):
    path.write_bytes(data if isinstance(data, bytes) else json.dumps(data).encode())
    return path


def test_prompt_files(tmp_path):
    def make(rng):
        name = rng.choice(list(FORMS))
        if rng.random() < 0.2:
            record = {
                "id": 1,
                rng.choice(["messages", "conversations", "turns"]): [{"from": "gpt", "value": "a"}, *CHAT],
            }
            return name, json.dumps(mutated_json(rng, record)).encode()
        return name, mutated_bytes(rng, FORMS[name].encode(rng.choice(["utf-8", "utf-8", "utf-16"])))

    def parse(given):
        assert all(isinstance(text, str) for text in read_corpus(saved(tmp_path / given[0], given[1])))
        assert all(isinstance(entry.prompt, str | list) for entry in read_prompts(tmp_path / given[0], strict=True))

    fuzz(1000, make, parse)


def test_results_and_journals(tmp_path):
    entries = read_prompts(saved(tmp_path / "in.csv", b"id,prompt\na,One\nb,Two\nc,Three\n"))

    def resume(data):
        with open_results(saved(tmp_path / "out", data), entries, ""):
            pass

    results, study = ((SAMPLES / name).read_bytes() for name in ("results-v0.jsonl", "study-v1.jsonl"))
    identity = json.loads(study.splitlines()[0])["identity"]
    fuzz(200, lambda rng: mutated_bytes(rng, results), resume)
    fuzz(200, lambda rng: mutated_bytes(rng, study), lambda data: Journal(saved(tmp_path / "study", data), identity))


def test_calibration_files(tmp_path, llm):
    data, fingerprint = (SAMPLES / "calibration-v1.safetensors").read_bytes(), llm._runtime.tokenizer.fingerprint()
    header = 8 + int.from_bytes(data[:8], "little")

    def parse(data):
        read_calibration(saved(tmp_path / "file", data), fingerprint, 258)

    fuzz(200, lambda rng: mutated_bytes(rng, data, header), parse)


def test_gguf_headers(checkpoint, tmp_path):
    path = tmp_path / "model.gguf"
    write_gguf(checkpoint(), path)
    data, end = path.read_bytes(), gguf.GGUFReader(path).data_offset
    fuzz(50, lambda rng: mutated_bytes(rng, data, end), lambda data: LLM(saved(path, data)).generate("Hi", BRIEF))


@pytest.mark.parametrize(
    ("family", "file"),
    [
        *((family, "config.json") for family in ("llama", "gpt2", "opt", "mamba2", "granitemoehybrid", "t5", "bart")),
        *(("llama", file) for file in ("tokenizer_config.json", "model.safetensors.index.json")),
        ("bart", "generation_config.json"),
    ],
)
def test_a_checkpoints_files(checkpoint, tmp_path, monkeypatch, family, file):
    monkeypatch.setattr("drafttree.models.adapter.knows", lambda config: False)
    folder = shutil.copytree(checkpoint(family, **{"shard": "20KB"} if "index" in file else {}), tmp_path / "model")
    config = json.loads((folder / file).read_text())
    if file == "tokenizer_config.json":
        (folder / "chat_template.jinja").unlink()
        config["added_tokens_decoder"] = {"1": {"content": "<s>", "special": True, "lstrip": False}}
        config["chat_template"] = [{"name": "default", "template": "{{ bos_token }}{{ messages }}"}]

    def parse(config):
        saved(folder / file, config)
        LLM(folder, None, threads=1).generate(CHAT[:1] if "tokenizer" in file else "Hi", BRIEF, Speculation("plain"))

    fuzz(30, lambda rng: mutated_json(rng, config), parse)


@pytest.mark.parametrize("file", ["config.json", "model.safetensors"])
def test_a_drafters_files(checkpoint, trained, tmp_path, file):
    folder = shutil.copytree(trained("specdec")[0], tmp_path / "drafter")
    data = (folder / file).read_bytes()

    def make(rng):
        if file == "config.json":
            return mutated_json(rng, json.loads(data))
        return mutated_bytes(rng, data, 8 + int.from_bytes(data[:8], "little")) if rng.random() < 0.9 else data

    fuzz(60, make, lambda data: LLM(checkpoint(), saved(folder / file, data).parent).generate("Hi", BRIEF))


def test_messages_schemas_and_tools(llm):
    def parse(given):
        params = SamplingParams(max_tokens=2, **{key: value for key, value in given.items() if key != "messages"})
        llm.generate(given.get("messages"), params, Speculation("plain"))

    big = LLM(llm._runtime.name, None)
    big._runtime.intake.max_context, llm = 10**4, big
    fuzz(150, lambda rng: mutated_json(rng, {"messages": CHAT, **STRUCTURE}), parse)


@pytest.mark.parametrize("kind", [ChatBody, CompletionBody])
def test_request_bodies(kind):
    body = {
        "model": "m",
        "max_tokens": 3,
        "stop": ["a"],
        "logit_bias": {"5": 1},
        "stream_options": {},
        "seed": 1,
        "n": 2,
    }
    body |= (
        {"messages": CHAT, "logprobs": True, **STRUCTURE} if kind is ChatBody else {"prompt": [[1, 2]], "logprobs": 1}
    )

    def make(rng):
        return rng.choice([json.dumps(mutated_json(rng, body)).encode(), mutated_bytes(rng, json.dumps(body).encode())])

    def parse(data):
        parse_body(kind, data).spec.params(SamplingParams())

    fuzz(300, make, parse, (DrafttreeError, Failure))


def test_method_labels():
    good = b"auto,tree:15,rsd-c:branching=2x1:trim=true,dyspec:threshold=0.1"
    fuzz(500, lambda rng: mutated_bytes(rng, good).decode("latin-1"), lambda text: parse_methods(text, Speculation()))
