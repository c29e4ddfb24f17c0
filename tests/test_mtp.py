"""Qwen3.5's MTP layer, against transformers' own layer of that family."""

import dataclasses
import functools
import re

import gguf
import numpy as np
import pytest
import torch
from autoregressive import (
    FEW,
    PARAMS,
    TREE,
    check_crowded_batch,
    check_every_method,
    check_later_turns,
    error_in_trees,
    head_of,
    largest_error,
    load_exact,
    watching,
)
from driving import make_request, step, submit, with_costs
from gguf_families import convert, stack_experts
from safetensors.torch import load_file, save_file
from tiny import VOCABULARY, edited_copy, random_tokens, reference_model
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5RMSNorm

from drafttree import LLM, DrafttreeError, SamplingParams, Speculation
from drafttree.drafters.published.mtp import has_built_in_layer
from drafttree.models import open_checkpoint

LAYERS = 4
NEXTN = {"fc": "eh_proj", "pre_fc_norm_embedding": "enorm", "pre_fc_norm_hidden": "hnorm", "norm": "shared_head_norm"}


class Reference(torch.nn.Module):
    def __init__(self, folder):
        super().__init__()
        torch.manual_seed(1)
        self.target = (reference_model(folder),)  # In a tuple, so that its weights are not among ours.
        config = self.target[0].config
        width = config.hidden_size
        self.fc = torch.nn.Linear(2 * width, width, bias=False)
        self.pre_fc_norm_embedding, self.pre_fc_norm_hidden, self.norm = (Qwen3_5RMSNorm(width) for _ in range(3))
        self.layers = torch.nn.ModuleList([type(self.target[0].model.layers[0])(config, LAYERS - 1)])
        for parameter in self.parameters():
            parameter.data.normal_(0, 0.2)

    def features(self, tokens):
        return self.target[0].model(torch.tensor([tokens]), use_cache=False).last_hidden_state[0]

    def layer(self, previous, tokens):
        model, count = self.target[0].model, len(tokens)
        embedded = model.embed_tokens(torch.tensor(tokens))
        x = self.fc(torch.cat([self.pre_fc_norm_embedding(embedded), self.pre_fc_norm_hidden(previous)], 1))[None]
        angles = model.rotary_emb(x, torch.arange(1, count + 1).expand(3, 1, -1))
        mask = torch.full((1, 1, count, count), -torch.inf).triu(1)
        return self.norm(self.layers[0](x, position_embeddings=angles, attention_mask=mask))[0]

    def logits(self, output):
        return self.target[0].lm_head(output)


@pytest.fixture(scope="module")
def bare(checkpoint):
    return checkpoint("qwen3_5_text", dtype="float32")


@pytest.fixture(scope="module")
def reference(bare):
    return Reference(bare)


def with_layer(bare, reference, target):
    folder = edited_copy(bare, target, mtp_num_hidden_layers=1)
    own = {f"mtp.{name}": values for name, values in reference.state_dict().items()}
    save_file(load_file(bare / "model.safetensors") | own, folder / "model.safetensors")
    return folder


@pytest.fixture(scope="module")
def model(bare, reference, tmp_path_factory):
    return with_layer(bare, reference, tmp_path_factory.mktemp("mtp"))


def add_block(reference, keys, tensors):
    """As llama.cpp's converter does."""
    names = gguf.get_tensor_name_map(
        gguf.MODEL_ARCH.QWEN35MOE if keys["expert_count"] else gguf.MODEL_ARCH.QWEN35, LAYERS + 1
    )
    own = {
        name.replace("layers.0", f"model.layers.{LAYERS}"): values.numpy()
        for name, values in reference.state_dict().items()
    }
    stack_experts(reference.target[0].config, own)
    for name, values in own.items():
        module = name.removesuffix(".weight")
        stored = f"blk.{LAYERS}.nextn.{NEXTN[module]}" if module in NEXTN else names.get_name(module)
        tensors[f"{stored}.weight"] = values + (values.ndim == 1)


def add_as_ollama(reference, keys, tensors):
    add_block(reference, keys, tensors)
    keys |= {"block_count": LAYERS, "nextn_predict_layers": None}
    modules = {f"nextn.{theirs}": ours for ours, theirs in NEXTN.items()}
    for name in [name for name in tensors if name.startswith(f"blk.{LAYERS}.")]:
        module, values = name.removeprefix(f"blk.{LAYERS}.").removesuffix(".weight"), tensors.pop(name)
        tensors[f"mtp.{modules.get(module, f'layers.0.{module}')}.weight"] = values - (values.ndim == 1)
    for part in ("gate", "up", "down"):
        for expert, values in enumerate(tensors.pop(f"mtp.layers.0.ffn_{part}_exps.weight", ())):
            tensors[f"mtp.layers.0.mlp.experts.{expert}.{part}_proj.weight"] = values


def only_block(reference, keys, tensors, dropped=rf"blk\.[0-{LAYERS - 1}]\."):
    add_block(reference, keys, tensors)
    for name in [name for name in tensors if re.match(dropped, name)]:
        del tensors[name]


@pytest.fixture(scope="module")
def mtp_file(bare, reference, tmp_path_factory):
    return convert(bare, tmp_path_factory.mktemp("mtp") / "mtp-model.gguf", functools.partial(only_block, reference))


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_the_layer_in_safetensors_matches(model, reference, backend):
    assert error_in_trees(load_exact(model, "mtp", backend=backend, device="cpu"), reference) < 1e-3


@pytest.mark.parametrize("dialect", [add_block, add_as_ollama])
def test_the_layer_in_gguf_matches(bare, reference, tmp_path, dialect):
    path = convert(bare, tmp_path / "model.gguf", functools.partial(dialect, reference))
    assert has_built_in_layer(open_checkpoint(path))
    assert error_in_trees(load_exact(path, "mtp"), reference) < 1e-3


def test_a_file_of_its_own_matches(bare, reference, mtp_file, tmp_path):
    only = functools.partial(only_block, reference, dropped=rf"(?!blk\.{LAYERS}\.)")
    for path in (mtp_file, convert(bare, tmp_path / "mtp-no-embedding.gguf", only)):
        assert error_in_trees(load_exact(bare, path), reference) < 1e-3


@pytest.mark.parametrize("dialect", [None, add_block, add_as_ollama, only_block])
def test_a_layer_with_experts_matches(checkpoint, tmp_path, dialect):
    bare = checkpoint("qwen3_5_moe_text", dtype="float32")
    reference = Reference(bare)
    if dialect:
        path = convert(bare, tmp_path / "model.gguf", functools.partial(dialect, reference))
    else:
        path = with_layer(bare, reference, tmp_path)
    assert has_built_in_layer(open_checkpoint(path)) == (dialect is not only_block)
    llm = load_exact(bare, path) if dialect is only_block else load_exact(path, "mtp")
    assert error_in_trees(llm, reference) < 1e-3


def test_the_layer_is_quantized_and_shares_the_targets_matrices(model, reference):
    llm = LLM(model, "mtp")
    assert 1e-3 < error_in_trees(llm, reference) < 0.3
    assert head_of(llm).lm_head.weight is llm._runtime.target.lm_head.weight
    assert head_of(llm).pass_bytes < head_of(load_exact(model, "mtp")).pass_bytes / 3


def test_the_vocabulary_is_trimmed_unless_a_request_says_otherwise(model, monkeypatch):
    monkeypatch.setattr("drafttree.speculation.resources.default_size", lambda _: 100)
    llm = LLM(model, "mtp")
    for trim in (None, False):
        with watching(llm) as seen:
            llm.generate([5, 6], PARAMS, Speculation("chain", trim=trim))
        assert all(np.isfinite(scored.logits[:100]).all() for scored in seen)
        assert np.isinf(seen[0].logits).any() == (trim is None)


def test_the_built_in_layer_is_the_first_choice(model):
    assert "drafted by mtp" in str(LLM(model))


def test_every_method_gives_the_tokens_of_plain(model):
    check_every_method(LLM(model, "mtp"))


@pytest.mark.parametrize("prefix_cache", [True, False])
def test_a_crowded_batch(model, reference, prefix_cache):
    check_crowded_batch(load_exact(model, "mtp", cache_bytes=330_000, prefix_cache=prefix_cache), reference)


def test_later_turns_go_on_from_the_targets_snapshots(model, reference):
    check_later_turns(load_exact(model, "mtp"), LLM(model, None), reference)


def test_a_text_that_only_the_target_has_cached_is_read_again(model, reference):
    llm = load_exact(model, "mtp")
    llm.generate(random_tokens(30), PARAMS, Speculation("plain"))
    assert error_in_trees(llm, reference) < 1e-3


def test_a_long_prompt_and_a_long_idle_spell(model, reference):
    llm = load_exact(model, "mtp")
    params = SamplingParams(max_tokens=50, seed=0, ignore_eos=True)
    request = make_request(llm, random_tokens(230), params, TREE)
    strategy = request.drafting.strategy
    policy = strategy.policy
    object.__setattr__(strategy, "policy", lambda draft: policy(draft) if draft.sampler.generated > 44 else iter(()))
    submit(llm, request)
    with watching(llm) as seen:
        while not request.closed:
            step(llm)
    assert len(seen[0].text) == 275
    assert largest_error(reference, seen[:3]) < 1e-3


def test_auto_pays_for_each_generation_in_a_pass(model, monkeypatch):
    """A node in the same pass as its parent is no free row, so fewer are asked for than of a draft model."""

    def further_runs():
        llm, runs = with_costs(LLM(model, "mtp"), 12, draft_seconds=0.05), []
        score = head_of(llm).score

        def counted(jobs):
            result = score(jobs)
            runs.append(result.generations - 1)
            return result

        head_of(llm).score = counted
        llm.generate(list(FEW) * 9, dataclasses.replace(PARAMS, max_tokens=40))
        return sum(runs)

    priced = further_runs()
    monkeypatch.setattr("drafttree.speculation.policies.auto._serial_cost", lambda *_: 0.0)
    assert priced < further_runs() / 2


def test_a_probe_leaves_no_page_in_use(model):
    head = head_of(LLM(model, "mtp"))
    assert head.probe(3, 0) > 0 and head.probe(6, 2048) > 0
    assert head.cache.pages_in_use == 0


def test_only_a_model_with_the_tensors_has_a_built_in_layer(bare, model, mtp_file, tmp_path):
    announced = edited_copy(bare, tmp_path, mtp_num_hidden_layers=1)
    assert [has_built_in_layer(open_checkpoint(path)) for path in (model, announced, mtp_file)] == [True, False, False]
    with pytest.raises(DrafttreeError, match="has no MTP layer; give an mtp- GGUF file"):
        LLM(announced, "mtp")
    with pytest.raises(DrafttreeError, match="give it as `draft`"):
        LLM(mtp_file)
    assert head_of(LLM(model, model)).kind == "model"


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("llama", {}, "needs a Qwen3.5 model, and .* is of the type llama"),
        ("qwen3_5_text", {"hidden_size": 32}, "hidden size is 48, and that of .* is 32"),
        ("qwen3_5_text", {"num_hidden_layers": 8}, "number of layers is 4, and that of .* is 8"),
        ("qwen3_5_text", {"vocab_size": 300}, f"vocabulary size is {VOCABULARY}, and that of .* is 300"),
    ],
)
def test_a_layer_for_another_target_is_refused(checkpoint, mtp_file, family, options, message):
    with pytest.raises(DrafttreeError, match=f"{mtp_file.name}.*{message}"):
        LLM(checkpoint(family, **options), mtp_file)


def test_a_second_layer_is_refused(model, tmp_path):
    tensors = load_file(model / "model.safetensors") | {"mtp.layers.1.input_layernorm.weight": torch.ones(48)}
    save_file(tensors, edited_copy(model, tmp_path) / "model.safetensors")
    with pytest.raises(DrafttreeError, match=r"mtp\.layers\.1\.input_layernorm"):
        LLM(tmp_path, "mtp")
