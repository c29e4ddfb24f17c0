"""A drafter with another tokenizer, and the choice of a drafter."""

import functools
import re
import shutil

import numpy as np
import pytest
import tokenizers
import transformers
from driving import preemptions, with_costs
from gguf_files import write_gguf
from test_faults import BASE, PLAIN, check_each_method_once, vary
from tiny import TEMPLATE, as_array, outcome, pages_in_use, random_tokens, reference_logprobs, reference_model

from drafttree import LLM, Speculation
from drafttree.drafters import choice
from drafttree.drafters.base import DrafterContext, ScoreJob
from drafttree.models import open_checkpoint
from drafttree.speculation.draft import Draft, DraftLimits
from drafttree.speculation.policies.fusion import Fusion
from drafttree.text.loading import read_tokenizer
from drafttree.tree import ROOT, Tree

SIZE = 270
# Words that are one token. Both sides have "the", only the target has ".\n", and only the drafter "\n ".
TARGET_MERGES = [("t", "h"), ("th", "e"), (".", "Ċ"), ("1", "2"), ("12", "3")]
DRAFTER_MERGES = [("h", "e"), ("t", "he"), ("Ċ", "Ġ"), ("ĊĠ", "Ġ")]


def byte_level(merges, reverse):
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet(), reverse=reverse)
    pieces = ["</s>", "<s>", *alphabet, *map("".join, merges)]
    core = tokenizers.Tokenizer(tokenizers.models.BPE({piece: id for id, piece in enumerate(pieces)}, merges))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    return core


def sentencepiece():
    pieces = ["</s>", "<s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "t", "h", "e", "th", "the", "▁the", "é"]
    merges = [("t", "h"), ("th", "e"), ("▁", "the")]
    core = tokenizers.Tokenizer(
        tokenizers.models.BPE({p: id for id, p in enumerate(pieces)}, merges, byte_fallback=True)
    )
    core.normalizer = tokenizers.normalizers.Replace(" ", "▁")
    steps = tokenizers.decoders
    core.decoder = steps.Sequence([steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse()])
    return core


@pytest.fixture(scope="module")
def folders(checkpoint, tmp_path_factory):
    def make(core, template=TEMPLATE):
        folder = shutil.copytree(checkpoint(dtype="float32", vocab_size=SIZE), tmp_path_factory.mktemp("m") / "model")
        core.add_special_tokens(["</s>", "<s>"])
        options = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": template}
        transformers.PreTrainedTokenizerFast(tokenizer_object=core, **options).save_pretrained(folder)
        return folder

    return {
        "byte-level": make(byte_level(TARGET_MERGES, reverse=False)),
        "sentencepiece": make(sentencepiece()),
        "drafter": make(
            byte_level(DRAFTER_MERGES, reverse=True), "{% for m in messages %}[{{ m.content }}]{% endfor %}"
        ),
    }


@pytest.fixture(scope="module")
def pair(folders):
    return functools.cache(lambda target="byte-level", **options: LLM(folders[target], folders["drafter"], **options))


@pytest.mark.parametrize("target", ["byte-level", "sentencepiece"])
def test_a_text_has_the_same_bytes_in_pieces(pair, folders, target):
    llm, own, text = pair(target), read_tokenizer(folders["drafter"]), "the théme 123.\n  the ✓"
    bridge = llm._runtime.resources.drafter._bridge
    pieces = bridge.spell_text(llm.encode(text))
    assert (own.decode(pieces), own.token_id("ĊĠĠ") in pieces or target == "sentencepiece") == (text, True)
    assert bridge.twins[llm.encode("the")].tolist() == own.encode("the")
    assert bridge.join(*llm.encode("th"), *llm.encode("e")) == llm.encode("the")[0]


def test_each_node_has_the_logits_of_its_own_text(pair, folders):
    """Over steps that keep a part of the tree. Its tokens have several pieces, or change the piece before them."""
    llm, own = pair(backend="torch", device="cpu"), read_tokenizer(folders["drafter"])
    drafter, reference = llm._runtime.resources.drafter, reference_model(folders["drafter"])
    stop, space, number, the, line = (llm.encode(text)[0] for text in (".\n", " ", "123", "the", "\n"))
    text = [*llm.encode("say the"), stop]
    state = drafter.open(DrafterContext(text, len(text) - 1, 0, None, None))
    for kept in ([space, space, number], [number, stop], [the], [stop], [space, the, the]):
        tree = Tree(text[-1])
        first = [ROOT, *(tree.add(ROOT, token) for token in (space, number, stop))]
        second = [tree.add(node, token) for node in first[1:] for token in (space, the)]
        state.status()
        state.catch_up(100)
        for nodes in (first, second):
            (rows,) = drafter.score([ScoreJob(state, tree, nodes)]).logits
            for node, found in zip(nodes, as_array(drafter.network, rows), strict=True):
                pieces = own.encode(llm._runtime.tokenizer.decode([*text, *tree.paths[node]]))
                expected = reference_logprobs(reference, pieces)[-1]
                newlines = np.logaddexp.reduce(expected[[own.token_id(piece) for piece in ("Ċ", "ĊĠ", "ĊĠĠ")]])
                assert found[line] - found[the] == pytest.approx(newlines - expected[own.token_id("the")], abs=1e-3)
                assert found[number] == -np.inf
        text += kept
        state.commit(tree.follow(kept[:-1]), None)
    assert state._state.length > 15
    state.close()


def test_a_token_of_several_pieces_takes_probability_from_its_first(pair):
    llm = pair()
    dot, line, stop, a, b = (llm.encode(text)[0] for text in (".", "\n", ".\n", "a", "b"))
    sampler = llm._runtime.intake.request([a], BASE, PLAIN, None).sampler
    draft = Draft(sampler, DraftLimits(8, 4, join=llm._runtime.resources.drafter._bridge.join))
    fusion = Fusion(draft, (), None)
    fusion.add_drafted(ROOT, {dot: 0.8, b: 0.1})
    node = draft.tree.children[ROOT][dot]
    fusion.add_drafted(node, fusion.add_joined(node, {line: 0.75, b: 0.2}, only_best=False))
    found = {draft.tree.paths[node]: draft.path_probs[node] for node in draft.best()}
    assert found == pytest.approx({(stop,): 0.6, (dot,): 0.2, (dot, b): 0.16, (b,): 0.1})


@pytest.mark.parametrize("target", ["byte-level", "sentencepiece"])
def test_every_method_equals_plain(pair, target):
    check_each_method_once(pair(target), vary(repetition_penalty=1.3))


def test_a_crowded_batch_equals_plain(pair, monkeypatch):
    llm = with_costs(pair(), 12, draft_seconds=0.01)
    prompts, params = [random_tokens(25, seed) for seed in range(3)], vary(max_tokens=70)
    expected, before = [outcome(llm.generate(prompt, params, PLAIN)) for prompt in prompts], preemptions(llm)
    monkeypatch.setattr(llm._runtime.engine.scheduler, "pages", 7)
    results = llm.generate_batch(
        prompts, params, [Speculation("tree", 7), Speculation("chain"), Speculation("tree", 5)]
    )
    assert (list(map(outcome, results)), preemptions(llm) > before, pages_in_use(llm)) == (expected, True, 0)


def test_the_drafter_reads_a_chat_in_its_own_template(pair, folders):
    llm, own = pair(), read_tokenizer(folders["drafter"])
    llm.generate([{"role": "user", "content": "Hello there"}], BASE, Speculation("chain"))
    assert llm._runtime.resources.drafter.network.cache.cached(own.encode("[Hello there]")) == len(
        own.encode("[Hello there]")
    )


def test_auto_leaves_it_idle_where_few_tokens_are_pieces(pair):
    llm, passes = with_costs(pair(), 12, draft_seconds=0.01), []
    for word in ("the", "123"):
        (token,) = llm.encode(word)
        passes.append(
            llm.generate(
                [token] * 20, vary(logit_bias={token: 100.0}, max_tokens=9), Speculation(min_match=32)
            ).stats.draft_passes
        )
    assert passes[1] == 0 < passes[0]


@pytest.mark.parametrize(
    ("model", "head"),
    [
        ("Qwen/Qwen3-8B", "deepseek-ai/dspark_qwen3_8b_block7"),
        ("unsloth/Qwen3-4B-GGUF:Q4_K_M", "deepseek-ai/dspark_qwen3_4b_block7"),
        ("ollama:gemma4:e2b", "google/gemma-4-E2B-it-assistant"),
        ("models/gemma-4-12b-it-Q4_0.gguf", "google/gemma-4-12B-it-assistant"),
        ("google/gemma-4-26B-A4B-it", "google/gemma-4-26B-A4B-it-assistant"),
        ("Qwen/Qwen3-30B-A3B", "RedHatAI/Qwen3-30B-A3B-speculator.eagle3"),
        ("ollama:gpt-oss:20b", "RedHatAI/gpt-oss-20b-speculator.eagle3"),
        ("Qwen/Qwen3-4B-Instruct-2507", None),
        ("Qwen/Qwen3-8B-Base", None),
        ("google/gemma-4-E2B", None),
    ],
)
def test_published_heads(model, head):
    assert choice.published_head(model) == head


def test_a_head_beside_a_file_must_bear_its_name(checkpoint, tmp_path):
    write_gguf(checkpoint(), tmp_path / "Tiny-1B-UD-Q4_K_XL.gguf")
    names = ["mtp-Tiny-1B.gguf", "dflash-Tiny-1B-BF16.gguf", "Tiny-1B-dflash-Q8_0.gguf", "dspark-Other-1B-Q8_0.gguf"]
    for name in [*names, "mmproj-Tiny-1B.gguf"]:
        (tmp_path / name).touch()
    target = open_checkpoint(tmp_path / "Tiny-1B-UD-Q4_K_XL.gguf")
    assert choice._heads_beside(target) == [str(tmp_path / names[2]), str(tmp_path / names[0])]


def test_a_head_in_the_targets_repository_is_found(hub, checkpoint, tmp_path):
    (folder := tmp_path / "files").mkdir()
    write_gguf(checkpoint(), folder / "tiny-Q4_K_M.gguf")
    for name in ("mtp-head-Q8_0.gguf", "mtp-head-Q4_K_M.gguf"):
        (folder / name).write_bytes(b"head")
    hub.publish("owner/tiny-GGUF", folder)
    assert choice._heads_beside(open_checkpoint("owner/tiny-GGUF:Q4_K_M")) == ["owner/tiny-GGUF:mtp-head-Q4_K_M.gguf"]


def test_a_large_target_goes_on_to_the_common_drafter_and_says_so(folders, monkeypatch, tmp_path):
    monkeypatch.setattr(choice, "COMMON_DRAFTER", str(folders["drafter"]))
    assert "drafted by no model" in str(LLM(folders["byte-level"]))
    monkeypatch.setattr(choice, "LEAST_BYTES_FOR_COMMON", 1000)
    monkeypatch.setattr(choice, "find_partner", lambda target: str(tmp_path))
    with pytest.warns(
        UserWarning, match=f"Going on with the drafter {re.escape(str(folders['drafter']))}. .*config.json"
    ):
        assert f"drafted by {folders['drafter']}" in str(LLM(folders["byte-level"]))
