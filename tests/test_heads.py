"""Trained drafters at work: one definition for training and drafting, and the tokens of plain decoding."""

import functools
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from driving import chunks_of, make_request
from tiny import VOCABULARY, edited_copy, fixed_target, outcome, pages_in_use, random_tokens
from training import load_student, train

from drafttree import LLM, DrafttreeError, SamplingParams, Speculation
from drafttree.formats.drafter import write_drafter
from drafttree.speculation.policies import best_first
from drafttree.speculation.strategy import Strategy
from drafttree.tree import ROOT

CASES = [("redrafter", "llama"), ("specdec", "llama"), ("redrafter", "t5"), ("specdec", "t5")]
GREEDY = SamplingParams(temperature=0, max_tokens=40, ignore_eos=True, logprobs=1)
SAMPLED = SamplingParams(temperature=0.4, seed=3, max_tokens=40, ignore_eos=True, repetition_penalty=1.1, logprobs=1)
PROMPT = random_tokens(37)
SAMPLES = Path(__file__).parent / "samples"


def drafts_of(llm, prompt, policy, params=GREEDY):
    """The drafts of a request that grows its trees with this policy."""
    drafts = []
    strategy = Strategy(lambda draft: drafts.append(draft) or policy(draft), 64, 3, uses_drafter=True)
    return drafts, chunks_of(llm, make_request(llm, prompt, params, strategy=strategy))[-1].result


def logits_of(draft, node):
    row = draft.logits[node]
    return np.array(draft.sampler.ops.to_numpy(row.logits)[row.number])


@pytest.mark.parametrize(("kind", "family"), CASES)
@pytest.mark.slow
def test_training_raises_acceptance(checkpoint, trained, tmp_path, kind, family):
    model, (folder, report) = checkpoint(family), trained(kind, family)
    if family == "llama":  # The usual one is too chaotic to learn in seconds.
        model, folder = checkpoint(initializer_range=0.03), tmp_path / "drafter"
        report = train(model, kind, folder)
    student, _ = load_student(model, kind, tmp_path)
    write_drafter(tmp_path, student.head_config, student.export())
    prompts, rates = [random_tokens(12, seed) for seed in range(100, 108)], []
    for drafter in (tmp_path, folder):
        results = LLM(model, drafter).generate_batch(prompts, GREEDY, Speculation(kind, width=1, depth=3))
        rates.append(sum(r.stats.accepted_tokens for r in results) / sum(r.stats.decode_passes for r in results))
    assert rates[1] > 2 * rates[0] + 0.4
    assert report["acceptance"] == sorted(report["acceptance"], reverse=True) and report["acceptance"][0] > 0.25
    assert all(row["same_tokens"] == row["prompts"] for row in report["methods"].values())
    assert sorted(path.name for path in folder.iterdir()) == ["config.json", "model.safetensors"]


@pytest.mark.parametrize(("kind", "family"), CASES)
def test_tokens_equal_plain_decoding(checkpoint, trained, kind, family):
    llm = LLM(checkpoint(family), trained(kind, family)[0])
    speculations = [Speculation(kind), Speculation(kind, 12), Speculation(kind, width=3, depth=6, trim=False)]
    speculations += [Speculation(), Speculation("tree", trim=50), Speculation("staged"), Speculation("rasd")]
    for params in (GREEDY, SAMPLED):
        plain = outcome(llm.generate(PROMPT, params, Speculation("plain")))
        results = llm.generate_batch([PROMPT] * len(speculations), params, speculations)
        results.append(llm.generate(PROMPT, params, speculations[0]))
        assert [outcome(result) for result in results] == [plain] * len(results)
        assert results[1].stats.accepted_tokens and results[-1].stats.cached_tokens >= len(PROMPT) - 1
    assert llm.generate(PROMPT, GREEDY, Speculation("rsd-s")).token_ids == llm.generate(PROMPT, GREEDY).token_ids
    assert pages_in_use(llm) == 0


@pytest.mark.parametrize(("kind", "family"), CASES)
def test_guesses_do_not_depend_on_the_cache_or_the_batch(checkpoint, trained, kind, family):
    """Rejection sampling makes every guess show in the tokens."""
    folder, sd = trained(kind, family)[0], Speculation("sd", 3)
    roomy, prompts = LLM(checkpoint(family), folder), [PROMPT[:length] for length in (37, 37, 33, 20, 1)]
    alone = [roomy.reset() or roomy.generate(prompt, SAMPLED, sd).token_ids for prompt in prompts]
    page = sum(model.token_bytes for model in roomy._runtime.engine.networks) * 32
    tight = LLM(
        checkpoint(family),
        folder,
        cache_bytes=page * (2 * (roomy._runtime.engine.scheduler.footprint.state_pages + 2) + 1),
    )
    tight.generate(PROMPT, SAMPLED, Speculation("plain"))  # The target has this text, and the drafter has not.
    for llm in (roomy, tight):
        assert [result.token_ids for result in llm.generate_batch(prompts, SAMPLED, sd)] == alone
    assert tight._runtime.engine.scheduler.preemptions and pages_in_use(tight) == 0


# Native logits measure up to 0.002 standard deviations off, or 0.07 once the drafter is rounded to int8.
@pytest.mark.parametrize(
    ("backend", "int8", "tolerance"), [("torch", False, 0.02), ("native", False, 0.01), ("native", True, 0.12)]
)
@pytest.mark.parametrize(("kind", "family"), [*CASES, ("specdec", "bart")])
@pytest.mark.thorough(every=2)
def test_training_logits_equal_drafting_logits(
    checkpoint, tmp_path, monkeypatch, kind, family, backend, int8, tolerance
):
    if not int8:
        monkeypatch.setattr("drafttree.backends.native.NativeOps.formats", ())
    torch.manual_seed(0)
    model = checkpoint(family, dtype="float32")  # Some processors round bf16's inputs, and the back ends would part.
    varied = SamplingParams(temperature=2.0, seed=0, max_tokens=100, ignore_eos=True)
    student, features = load_student(model, kind, tmp_path, [PROMPT, random_tokens(99, 1)], varied)
    with torch.no_grad():  # Every layer must matter.
        for name, parameter in student.parameters.items():
            parameter += (0.1 if name.endswith("bias") else 0.08) * torch.randn_like(parameter)
    write_drafter(tmp_path, student.head_config, student.export())
    text = features.texts[0]
    answer = features.tokens[text.answer : text.end].tolist()

    def along_the_answer(draft):
        nodes = [ROOT]
        for token in answer[draft.sampler.generated :][: draft.limits.depth - 1]:
            nodes.append(draft.add(nodes[-1], token))
        draft.add(ROOT, (answer[draft.sampler.generated] + 1) % VOCABULARY)
        yield nodes[:1]
        yield nodes[1:]

    drafts, result = drafts_of(LLM(model, tmp_path, backend=backend), PROMPT, along_the_answer, varied)
    assert result.token_ids == answer
    dataset, order = student.dataset, np.argsort(student.dataset.kept)
    for step, draft in enumerate(drafts[:8]):
        with torch.no_grad():
            expected = dataset.logits(student.guess(text, np.array([text.answer + 3 * step]))[0])[:3, order].numpy()
        drafted = np.stack([logits_of(draft, node) for node in range(3)])
        assert np.abs(drafted - expected).max() < tolerance * expected.std()


def test_beams_are_the_best_paths_and_share_their_prefixes(checkpoint, trained):
    llm = LLM(checkpoint(), trained("redrafter", "llama")[0])
    for width in (1, 5):
        drafts, _ = drafts_of(llm, PROMPT, functools.partial(best_first.grow_beam, width=width))
        for draft in (draft for draft in drafts if draft.limits.depth == 3):
            beams = {(): 0.0}
            for _ in range(3):
                longer = {}
                for path, score in beams.items():
                    logprobs = torch.tensor(logits_of(draft, draft.tree.follow(path)[-1])).log_softmax(0).tolist()
                    longer |= {(*path, token): score + logprob for token, logprob in enumerate(logprobs)}
                beams = dict(sorted(longer.items(), key=lambda beam: -beam[1])[:width])
            verified = {draft.tree.paths[node]: draft.path_probs[node] for node in draft.best()}
            assert len(verified) == len(draft.best())
            assert set(verified) == {path[:length] for path in beams for length in (1, 2, 3)}
            assert [np.log(verified[path]) for path in beams] == pytest.approx(list(beams.values()), abs=1e-3)


def test_a_block_takes_one_pass_however_wide_its_tree(checkpoint, trained):
    llm = LLM(checkpoint("t5"), trained("specdec", "t5")[0])
    block, tree = (llm.generate(PROMPT, GREEDY, Speculation("specdec", budget)).stats for budget in (None, 20))
    assert tree.drafted_tokens / tree.decode_passes > 15 and 3 < block.drafted_tokens / block.decode_passes <= 4
    assert 0 < block.draft_passes <= block.decode_passes and 0 < tree.draft_passes <= tree.decode_passes


def test_a_mask_sees_neither_its_label_nor_later_text(checkpoint, tmp_path):
    student, features = load_student(checkpoint(), "specdec", tmp_path, [PROMPT, PROMPT[:20]], GREEDY)
    text, dataset = features.texts[0], student.dataset
    roots = np.array([text.answer + 5, text.answer + 20])
    before = student.guess(text, roots)
    dataset._states = np.array(dataset._states)
    dataset._states[roots[0] + 1 : text.end], dataset._tokens[roots[0] + 1 : text.end] = 1, 0
    after = student.guess(text, roots)
    assert torch.allclose(before[0], after[0], atol=1e-6) and not torch.allclose(before[1], after[1], atol=1e-3)


def test_glancing_reveals_a_falling_share_of_the_wrong_masks(checkpoint, tmp_path, monkeypatch):
    student, _ = load_student(checkpoint(), "specdec", tmp_path, [PROMPT, PROMPT[:20]], GREEDY, depth=10)

    def learnt(right, progress):
        monkeypatch.setattr(student.dataset, "is_right", lambda _, rows, size: torch.full((len(rows),), right))
        return len(student.sample_batch(np.random.default_rng(0), 2000, progress).rows)

    every = learnt(True, 0.0)
    assert 0.5 <= learnt(False, 0.0) / every < 0.55 and 0.7 <= learnt(False, 1.0) / every < 0.76


def test_a_drafter_suits_its_target_in_any_precision_and_no_other(checkpoint, trained):
    folder = trained("redrafter", "llama")[0]
    assert LLM(checkpoint(), folder, weights="int4").generate(PROMPT, GREEDY, Speculation("redrafter")).token_ids
    others = {
        "other weights": {"seed": 1},
        "another tokenizer": {"reverse": True},
        "another shape": {"hidden_size": 64},
    }
    for cause, options in others.items():
        with pytest.raises(DrafttreeError, match=f"was trained for {checkpoint()}, and .* has {cause}; use that model"):
            LLM(checkpoint(**options), folder)
    with pytest.raises(DrafttreeError, match="is a trained drafter; give it as `draft`"):
        LLM(folder)
    for draft, method in ((folder, "specdec"), (checkpoint(), "redrafter"), (None, "redrafter")):
        with pytest.raises(DrafttreeError, match=f"needs a drafter from `drafttree train --kind {method}`"):
            LLM(checkpoint(), draft).generate(PROMPT, GREEDY, Speculation(method))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"version": 2}, "format version 2; upgrade"),
        ({"kind": "eagle"}, "'eagle'; choose one of: redrafter, specdec"),
        ({"kind": "specdec"}, "damaged .its layer mask.0"),
        ({"layers": 3}, "damaged .its layer block.1"),
        ({"depth": "3"}, "damaged .config.json"),
        ({"target": None}, "damaged .config.json"),
    ],
)
def test_a_damaged_config_is_refused(checkpoint, trained, tmp_path, changes, message):
    with pytest.raises(DrafttreeError, match=message):
        LLM(checkpoint(), edited_copy(trained("redrafter", "llama")[0], tmp_path, **changes))


def test_damaged_weights_are_refused(checkpoint, trained, tmp_path):
    path = edited_copy(trained("redrafter", "llama")[0], tmp_path) / "model.safetensors"
    data = path.read_bytes()
    for damaged, message in ((data[:-9] + bytes([data[-9] ^ 1]) + data[-8:], "checksum"), (data[:-9], "truncated")):
        path.write_bytes(damaged)
        with pytest.raises(DrafttreeError, match=message):
            LLM(checkpoint(), tmp_path)


def test_a_drafter_loads_from_the_hub_and_then_from_its_cache(checkpoint, trained, hub):
    hub.publish("owner/drafter", trained("redrafter", "llama")[0])
    for asks in (True, False):
        hub.clear_log()
        assert LLM(checkpoint(), "owner/drafter").generate(PROMPT, GREEDY, Speculation("redrafter")).stats.draft_passes
        assert bool(hub.requests) == asks


@pytest.mark.parametrize(("kind", "family"), [("redrafter", "llama"), ("specdec", "t5")])
def test_version_1_still_means_the_same(checkpoint, tmp_path, kind, family):
    """The samples have random weights."""
    sample = SAMPLES / f"{kind}-v1"
    llm = LLM(fixed_target(checkpoint, tmp_path, family), sample, backend="torch", device="cpu")
    (draft, *_), _ = drafts_of(llm, [5, 6, 7], functools.partial(best_first.grow_beam, width=1))
    logits = [logits_of(draft, node)[:4].tolist() for node in range(3)]
    assert np.array(logits) == pytest.approx(np.array(json.loads((sample / "logits.json").read_text())), abs=0.01)


def test_an_unfinished_run_of_version_1_resumes(checkpoint, tmp_path):
    folder, lines = shutil.copytree(SAMPLES / "run-v1", tmp_path / "run"), []
    target, data = fixed_target(checkpoint, tmp_path / "target", "llama"), tmp_path / "data.txt"
    data.write_text("One.\nTwo.\n")
    assert train(target, "redrafter", folder, lines.append, steps=2, data=data)["steps"] == 2
    assert "Resuming" in lines[0] and "Training" in lines[1]
