"""Gemma 4's assistants, against transformers' own classes."""

import functools
import json
import math
import shutil
import warnings

import gguf
import numpy as np
import pytest
import torch
import transformers
from driving import make_request, preemptions, with_costs
from gguf_families import CONVERSIONS
from gguf_files import save_gguf
from safetensors.numpy import load_file, save_file
from test_faults import BASE, check_each_method_once, vary
from tiny import END, FULL, SHAPES, SLIDING, VOCABULARY, edited_copy, outcome, pages_in_use, random_tokens
from tiny import reference_model as load_reference

from drafttree import LLM, DrafttreeError, SamplingParams, Speculation
from drafttree.drafters import published
from drafttree.drafters.published.assistant import Assistant
from drafttree.runtime import run_requests
from drafttree.speculation.health import HeadHealth
from drafttree.speculation.strategy import Strategy
from drafttree.tree import ROOT

pytestmark = pytest.mark.filterwarnings("ignore:The first guess")

E2B, UNIFIED = "gemma4_text", "gemma4_unified_text"
CLUSTERS = {"use_ordered_embeddings": True, "num_centroids": 43, "centroid_intermediate_top_k": 5}
GREEDY = SamplingParams(temperature=0, max_tokens=45, logit_bias={END: -math.inf})


def make_assistant(folder, family=E2B, text=None, **options):
    torch.manual_seed(1)
    own = {"hidden_size": 32, "num_hidden_layers": 3, "layer_types": [SLIDING, SLIDING, FULL], "model_type": family}
    own |= {"num_kv_shared_layers": 3, "use_double_wide_mlp": False, "tie_word_embeddings": True}
    own |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
    config = transformers.AutoConfig.for_model(
        family.replace("text", "assistant"),
        text_config=SHAPES[family] | own | (text or {}),
        **{"backbone_hidden_size": 48} | options,
    )
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.normal_(float(parameter.ndim == 1), 0.15)
        for name, buffer in model.named_buffers():
            if name.endswith("layer_scalar"):
                buffer.uniform_(0.6, 1.4)
            if name.endswith("token_ordering"):
                buffer.copy_(torch.randperm(len(buffer)))
    model.save_pretrained(folder)
    return folder


def as_gguf(folder, path):
    """With the conventions of llama.cpp's converter."""
    model = load_reference(folder)
    config = model.config.text_config
    tensors = {name: values.numpy() for name, values in model.state_dict().items() if name != "lm_head.weight"}
    keys = {
        "block_count": config.num_hidden_layers,
        "nextn_predict_layers": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "embedding_length_out": model.config.backbone_hidden_size,
        "attention.head_count": config.num_attention_heads,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "rope.freq_base": float(config.rope_parameters[FULL]["rope_theta"]),
    }
    CONVERSIONS["gemma4"](config, keys, tensors)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GEMMA4, config.num_hidden_layers)
    named = {
        f"nextn.{name}" if "projection" in name else names.get_name(name, (".weight",)) or name: (values, None)
        for name, values in tensors.items()
        if "attn_k" not in name
    }
    save_gguf(path, "gemma4-assistant", {f"gemma4-assistant.{key}": value for key, value in keys.items()}, named)
    return path


@pytest.fixture(scope="module")
def assistant(tmp_path_factory):
    return functools.cache(lambda *given, **more: make_assistant(tmp_path_factory.mktemp("assistant"), *given, **more))


@pytest.fixture
def unquantized(monkeypatch):
    monkeypatch.setitem(published.LOADERS, "assistant", functools.partial(Assistant, quantize=False))


@torch.no_grad()
def reference_logits(target, head, text, path):
    """The assistant's logits after a text, which the target has read but for its last token, and then a path."""
    read = target(torch.tensor([text[:-1]]), output_hidden_states=True, return_shared_kv_states=True)
    state = read.hidden_states[-1][:, -1:]
    for token in (text[-1], *path):
        output = head(
            inputs_embeds=torch.cat([target.get_input_embeddings()(torch.tensor([[token]])), state], -1),
            position_ids=torch.tensor([[len(text) - 1]]),
            shared_kv_states=read.shared_kv_states,
        )
        state = output.last_hidden_state
    logits = output.logits[0, 0].numpy()
    return np.where(logits == logits.min(), -np.inf, logits) if head.config.use_ordered_embeddings else logits


def scored_nodes(llm, prompts, params=GREEDY):
    """The text, path and logits of nodes in trees of which the target accepts the second child and its child."""
    scored, requests = [], []

    def grow(draft, answer):
        first, second, third = answer[draft.sampler.generated :][:3]
        wrong = draft.add(ROOT, (first + 1) % VOCABULARY)
        right = draft.add(ROOT, first)
        below = draft.add(right, second)
        last = draft.add(below, (third + 1) % VOCABULARY)
        yield [ROOT, wrong, right]
        yield [below, draft.add(wrong, 7), last]
        for node in (ROOT, wrong, last):
            logits = draft.sampler.ops.to_numpy(draft.logits[node].logits)[draft.logits[node].number]
            scored.append((list(draft.sampler.tokens), draft.tree.paths[node], logits.copy()))

    plain = LLM(llm._runtime.name, None, backend=llm._runtime.ops.backend)
    for prompt in prompts:
        answer = [*plain.generate(prompt, params, Speculation("plain")).token_ids, 2, 2]
        strategy = Strategy(functools.partial(grow, answer=answer), 8, 8, uses_drafter=True)
        requests.append(make_request(llm, prompt, params, strategy=strategy))
    results = [chunk.result for _, chunk in run_requests(llm._runtime.loop, requests) if chunk.result]
    assert all(result.stats.tokens_per_pass > 2.5 for result in results)
    assert pages_in_use(llm) == 0
    return scored, results


def largest_error(scored, model, folder):
    target, head = load_reference(model), load_reference(folder)
    errors = []
    for text, path, logits in scored:
        expected = reference_logits(target, head, text, path)
        assert (np.isinf(logits) == np.isinf(expected)).all()
        errors.append(np.abs(logits[np.isfinite(expected)] - expected[np.isfinite(expected)]).max())
    return max(errors)


@pytest.mark.parametrize(
    ("family", "options", "format", "loading"),
    [
        (E2B, {}, "safetensors", {}),
        (E2B, {}, "safetensors", {"backend": "torch", "device": "cpu"}),
        (E2B, CLUSTERS, "safetensors", {}),
        (UNIFIED, CLUSTERS, "safetensors", {"backend": "torch", "device": "cpu"}),
        (UNIFIED, {"tie_word_embeddings": False}, "safetensors", {"prefix_cache": False}),
        (E2B, {}, "gguf", {}),
        (UNIFIED, {}, "gguf", {}),
    ],
)
def test_logits_equal_those_of_transformers(
    checkpoint, assistant, unquantized, tmp_path, family, options, format, loading
):
    """Two texts share each pass. One begins within the window, and the other's window crosses the edge of a page."""
    model, folder = checkpoint(family, dtype="float32"), assistant(family, **options)
    llm = LLM(model, as_gguf(folder, tmp_path / "mtp.gguf") if format == "gguf" else folder, **loading)
    scored, _ = scored_nodes(llm, [random_tokens(5), random_tokens(33, 1)], vary(max_tokens=14))
    assert largest_error(scored, model, folder) < 1e-3


def test_the_target_keeps_the_page_that_only_the_assistant_sees(checkpoint, assistant, unquantized):
    """The assistant sees two tokens more than the target's next one does. These texts have them in an earlier page."""
    model, folder = checkpoint(E2B, dtype="float32"), assistant()
    llm = LLM(model, folder, prefix_cache=False)
    scored, _ = scored_nodes(llm, [random_tokens(length, length) for length in (72, 73, 74)], vary(max_tokens=4))
    assert largest_error(scored, model, folder) < 1e-3


def test_a_context_within_the_window_has_no_window_store(checkpoint, assistant, unquantized):
    model, folder = checkpoint(E2B, dtype="float32"), assistant()
    scored, _ = scored_nodes(LLM(model, folder, max_context=9), [random_tokens(2)], vary(max_tokens=7))
    assert largest_error(scored, model, folder) < 1e-3


def test_a_second_turn_starts_from_the_cache(checkpoint, assistant, unquantized):
    model, folder, prompt = checkpoint(E2B, dtype="float32"), assistant(), random_tokens(66)
    llm = LLM(model, folder)
    first = llm.generate(prompt, vary(max_tokens=7), Speculation("tree"))
    scored, (second,) = scored_nodes(llm, [[*prompt, *first.token_ids]], vary(max_tokens=7))
    assert second.stats.cached_tokens == len(prompt) + 6
    assert largest_error(scored, model, folder) < 1e-3


def test_int8_weights_give_nearly_the_same_logits(checkpoint, assistant):
    model, folder = checkpoint(E2B, dtype="float32"), assistant()
    scored, _ = scored_nodes(LLM(model, folder), [random_tokens(20)], vary(max_tokens=4))
    assert 1e-3 < largest_error(scored, model, folder) < 0.3


@pytest.mark.parametrize(("family", "options"), [(E2B, CLUSTERS), (UNIFIED, {})])
@pytest.mark.thorough(every=2)
def test_every_method_gives_the_tokens_of_plain(checkpoint, assistant, family, options):
    check_each_method_once(LLM(checkpoint(family), assistant(family, **options)), BASE)


@pytest.mark.parametrize("prefix_cache", [True, False])
def test_a_crowded_batch(checkpoint, assistant, unquantized, prefix_cache):
    model, folder = checkpoint(E2B, dtype="float32"), assistant()
    page = 32 * LLM(model, None)._runtime.target.token_bytes
    llm = LLM(model, folder, cache_bytes=6 * page, prefix_cache=prefix_cache)
    prompts = [random_tokens(20 + seed, seed) for seed in range(4)]
    scored, _ = scored_nodes(llm, prompts)
    assert preemptions(llm)
    assert largest_error(scored[2::9], model, folder) < 1e-3
    plain = [outcome(llm.generate(prompt, BASE, Speculation("plain"))) for prompt in prompts]
    for method in ("tree", "auto"):
        assert list(map(outcome, with_costs(llm, 12).generate_batch(prompts, BASE, Speculation(method)))) == plain
    assert pages_in_use(llm) == 0


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ({"family": "gemma3_text"}, "the type gemma4, and .* has the type gemma3_text"),
        ({"family": E2B, "hidden_size": 40}, "a hidden size of 48, and .* has 40"),
        ({"family": E2B, "vocab_size": 260, "vocab_size_per_layer_input": 260}, "vocabulary of 258, and .* has 260"),
        ({"family": UNIFIED}, "full_attention whose key heads are 2 of size 24, and .* has 1 of size 24"),
    ],
)
def test_another_target_is_refused(checkpoint, assistant, target, message):
    with pytest.raises(DrafttreeError, match=message) as refusal:
        LLM(checkpoint(**target), assistant())
    assert str(checkpoint(**target)) in str(refusal.value) and str(assistant()) in str(refusal.value)


@pytest.mark.parametrize(
    "change",
    [{"hidden_size_per_layer_input": 8}, {"enable_moe_block": True}, {"num_kv_shared_layers": 1}],
    ids=lambda change: next(iter(change)),
)
def test_a_feature_that_we_lack_is_refused(checkpoint, assistant, tmp_path, change):
    text = json.loads((assistant() / "config.json").read_text())["text_config"]
    with pytest.raises(DrafttreeError, match=next(iter(change))):
        LLM(checkpoint(E2B), edited_copy(assistant(), tmp_path, text_config=text | change))


def test_clusters_that_do_not_fit_are_refused(checkpoint, assistant, tmp_path):
    folder = assistant(**CLUSTERS)
    with pytest.raises(DrafttreeError, match="masked_embedding"):
        LLM(checkpoint(E2B), edited_copy(folder, tmp_path / "off", use_ordered_embeddings=False))
    path = shutil.copytree(folder, tmp_path / "zeros") / "model.safetensors"
    save_file(load_file(path) | {"masked_embedding.token_ordering": np.zeros(VOCABULARY, np.int64)}, path)
    with pytest.raises(DrafttreeError, match="lists each of 258 tokens once"):
        LLM(checkpoint(E2B), path.parent)


@pytest.mark.parametrize("method", ["chain", "rsd-s", "auto"])
def test_a_head_that_is_always_wrong_gets_one_warning(checkpoint, assistant, method):
    llm = with_costs(LLM(checkpoint(E2B), assistant()), 12, draft_seconds=0.001)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        llm.generate(random_tokens(9), vary(max_tokens=30), Speculation(method))
        assert not caught
        for seed in range(3):
            llm.generate(random_tokens(9, seed), vary(max_tokens=100), Speculation(method))
    (warning,) = caught
    assert f"drafter {assistant()} was right in" in str(warning.message)


def test_a_drafter_that_is_often_right_gets_no_warning(checkpoint):
    """At this temperature, few of its guesses are the tokens that are sampled."""
    llm = LLM(checkpoint(), checkpoint(disturb=0.015))
    llm._runtime.engine.speculator._health = HeadHealth("sibling")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        llm.generate(random_tokens(9), vary(max_tokens=200, temperature=50), Speculation("sd", 1))
