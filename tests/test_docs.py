"""The manual's examples, on a tiny model in place of the ones that they name."""

import json
import re
import shlex
import sys
from pathlib import Path

import pytest
import typer.main
from tiny import edited_copy, outcome

import drafttree
from drafttree import LLM, SamplingParams, Speculation, cli

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
CHAT = [{"role": "user", "content": "Why is the sky blue?"}]
SCHEMA = {"enum": ["Paris"]}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def commands(page):
    lines = "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("drafttree ")]


@pytest.fixture
def tiny_models(checkpoint, tmp_path, monkeypatch):
    """Every model is the tiny one, and the working folder has the files that the examples read."""
    model = edited_copy(checkpoint(), tmp_path / "model", max_position_embeddings=4096)
    edited_copy(model, tmp_path / "brief", "generation_config.json", max_new_tokens=6)
    monkeypatch.setattr("drafttree.models.locate", lambda name, *_: tmp_path / "brief")
    monkeypatch.chdir(tmp_path)
    for name in ("prompts.jsonl", "answers.jsonl"):
        (tmp_path / name).write_text("".join(blocks(ROOT / "docs/usage.md", "json")))
    (tmp_path / "counting.py").write_text(blocks(ROOT / "docs/adding-a-drafter.md", "python")[0])
    (tmp_path / "manual.txt").write_text("A manual.")
    (tmp_path / "schema.json").write_text(json.dumps(SCHEMA))


@pytest.mark.parametrize(
    "page", [p for p in PAGES if blocks(p, "python") and "adding" not in p.name], ids=lambda p: p.name
)
def test_python_examples_run(page, tiny_models, monkeypatch):
    run, ran = drafttree.llm._run, []

    def eager_to_finish(loop, requests):
        """Random weights would never close a string."""
        for request in requests:
            closing = dict.fromkeys(given.encode('"}'), 30.0) if request.sampler.constraint else None
            object.__setattr__(request.sampler.params, "logit_bias", closing)
        ran.extend(requests)
        return run(loop, requests)

    monkeypatch.setattr("drafttree.llm._run", eager_to_finish)
    names = {name: getattr(drafttree, name) for name in drafttree.__all__} | {"json": json, "model": "tiny"}
    names |= {"chat": list(CHAT), "prompt": "Hi", "params": SamplingParams(), "weather": lambda city: "Sunny"}
    names["llm"] = given = LLM("tiny", "tiny")
    for block in blocks(page, "python"):
        exec(block, names)
    assert names["llm"] is not given or ran
    assert all(request.closed and request.sampler.generated for request in ran)


@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)], ids=lambda page: page.name)
def test_commands_parse_and_the_quick_ones_run(page, tiny_models, monkeypatch, capsys):
    """Servers, benchmarks and training have tests of their own."""
    for name, *arguments in commands(page):
        command = typer.main.get_command(cli.app).commands[name]
        assert command.make_context(name, list(arguments)).params
        if name in ("generate", "calibrate") and "--replicas" not in arguments:
            monkeypatch.setattr(
                sys, "argv", ["drafttree", name, *arguments, *["--tokens", "9"] * (name == "calibrate")]
            )
            with monkeypatch.context() as patch, pytest.raises(SystemExit) as stopped:
                patch.setattr("warnings.showwarning", None)
                cli.main()
            assert not stopped.value.code, capsys.readouterr().err


def test_the_example_drafter_drafts(tiny_models):
    use = blocks(ROOT / "docs/adding-a-drafter.md", "python")[1]
    params = SamplingParams(
        temperature=0, max_tokens=30, logit_bias={t: 1e4 - 100.0 * t for t in range(5, 45)}, repetition_penalty=100.0
    )
    names = {"LLM": LLM, "Speculation": Speculation, "model": "tiny", "prompt": [3, 4], "params": params}
    exec(use, names)
    assert outcome(names["result"]) == outcome(names["llm"].generate([3, 4], params, Speculation("plain")))
    assert names["result"].stats.tokens_per_pass > 4


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.is_file(), file
        titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
