"""Stacks of layers on given hidden states, and the hidden states that a pass returns, against transformers."""

import dataclasses

import numpy as np
import pytest
import torch
from test_models import PARENTS, VARIANTS, load, path_to
from tiny import as_array, random_tokens, read_text, reference_model

from drafttree import DrafttreeError
from drafttree.backends import open_backend
from drafttree.backends.ops import PAGE_TOKENS
from drafttree.models import load_model, open_checkpoint
from drafttree.models.base import Feed, chain
from drafttree.models.stack import Stack

BACKENDS = pytest.mark.parametrize("backend", ["native", "torch"])
UNLIKE_LAYERS = [  # The first and the last have one shape of cache, and each has a RoPE of its own.
    {"num_key_value_heads": 2, "head_dim": 12},
    {"num_key_value_heads": 1, "head_dim": 20, "seed": 1},
    {"num_key_value_heads": 2, "head_dim": 12, "seed": 2, "rope_parameters": {"rope_theta": 50.0}},
]


@BACKENDS
def test_layers_may_differ_in_cache_shape_and_rope(checkpoint, backend):
    ops = open_backend(backend, "cpu", None)
    folders = [checkpoint(dtype="float32", **options) for options in UNLIKE_LAYERS]
    models = [load_model(open_checkpoint(folder), ops) for folder in folders]
    layers = []
    for index, model in enumerate(models):
        layer = model.parts.layers[0]
        attention, mlp = layer.blocks
        layers.append(layer._replace(blocks=[dataclasses.replace(attention, layer=index), mlp]))
    stack = Stack(ops, layers, "f32")
    assert stack.token_bytes == sum(model.token_bytes // len(model.parts.layers) for model in models)

    references = [reference_model(folder).model for folder in folders]
    state = stack.cache.open()

    def found(x, parents):
        inputs = stack.prepare([Feed(state, [0] * len(x), parents, 0, len(x))])
        return ops.to_numpy(stack.run(ops.from_numpy(x), inputs)[0])

    def expected(*parts):
        x = torch.tensor(np.concatenate(parts))[None]
        with torch.no_grad():
            for reference in references:
                x = reference(inputs_embeds=x, output_hidden_states=True).hidden_states[1]
        return x[0].numpy()

    random = np.random.default_rng(0)
    text, tree, after = (random.standard_normal((rows, 48), np.float32) for rows in (PAGE_TOKENS - 3, len(PARENTS), 3))
    np.testing.assert_allclose(found(text, chain(len(text))), expected(text), atol=1e-3)
    stack.cache.commit(state, range(len(text)))
    nodes = [expected(text, tree[path_to(node)])[-1] for node in range(len(tree))]
    np.testing.assert_allclose(found(tree, PARENTS), nodes, atol=1e-3)
    stack.cache.commit(state, path_to(10))  # Moves slots across a page's end, in the stores of both shapes.
    np.testing.assert_allclose(found(after, chain(3)), expected(text, tree[path_to(10)], after)[-3:], atol=1e-3)


def layer_inputs(reference, tokens, source):
    """transformers' residual stream as it enters each decoder layer: [layer][token, hidden_size]."""
    ids = torch.tensor([tokens])
    with torch.no_grad():
        if source:
            output = reference(input_ids=ids[:, :source], decoder_input_ids=ids[:, source:], output_hidden_states=True)
            return [states[0].numpy() for states in output.decoder_hidden_states[:-1]]
        output = reference(input_ids=ids, output_hidden_states=True, use_cache=False)
        return [states[0].numpy() for states in output.hidden_states[:-1]]


@BACKENDS
@pytest.mark.parametrize("variant", ["llama", "gpt2", "opt as the 350M", "granite with rope", "t5", "bart"])
def test_taps_are_the_kept_rows_of_what_enters_each_layer(checkpoint, variant, backend):
    family, options = VARIANTS[variant]
    folder = checkpoint(family, dtype="float32", **options)
    model, reference = load(folder, backend), reference_model(folder)
    texts, kept = [random_tokens(20), random_tokens(13, 1)], [3, 5]
    source = 6 if model.max_source else 0
    taps = list(reversed(range(len(model.parts.layers))))

    def forward(taps):
        states = [model.open((), text[: source + 1]) for text in texts]
        feeds = [Feed(*each, chain(len(each[1])), 1, rows) for *each, rows in zip(states, texts, kept, strict=True)]
        return model.forward(feeds, taps)

    output = forward(taps)
    expected = [layer_inputs(reference, text, source) for text in texts]
    for layer, tapped in zip(taps, output.taps, strict=True):
        rows = np.concatenate([states[layer][-count:] for states, count in zip(expected, kept, strict=True)])
        np.testing.assert_allclose(model.ops.to_numpy(tapped), rows, rtol=1e-4, atol=1e-3)
    assert np.array_equal(model.ops.to_numpy(output.hidden), model.ops.to_numpy(forward(()).hidden))


@pytest.mark.parametrize("layer", [-1, 2])
def test_a_tap_outside_the_model_is_refused(checkpoint, layer):
    model = load(checkpoint())
    with pytest.raises(DrafttreeError, match=f"no layer {layer} .* from 0 to 1"):
        model.forward([Feed(model.open(), [5], [-1], 1)], [layer])


def test_the_adapter_has_no_head_and_refuses_taps(checkpoint):
    model = load(checkpoint(dtype="float32", hidden_act="gelu"), "torch")
    assert model.lm_head is None
    with pytest.raises(DrafttreeError, match="runs through transformers"):
        model.forward([Feed(model.open(), [5], [-1], 1)], [0])


@pytest.mark.parametrize("family", ["llama", "t5"])
def test_a_prepared_pass_runs_later_and_again_without_bookkeeping(checkpoint, family, monkeypatch):
    model = load(checkpoint(family))
    texts = random_tokens(40), random_tokens(9, 1)
    sources = (34, 4) if model.max_source else (0, 0)
    expected, prepared = [], []
    for text, source in zip(texts, sources, strict=True):
        expected.append(read_text(model, model.open((), text[: source + 1]), text, source))
        feed = Feed(model.open((), text[: source + 1]), text, chain(len(text)), len(text) - source)
        prepared.append(model.prepare([feed]))
    for owner, name in ((model.cache, "extend"), (model.cache, "commit"), (model.ops, "layout")):
        monkeypatch.setattr(owner, name, None)
    for index in (1, 0, 1):
        assert np.array_equal(as_array(model, model.run(prepared[index]).logits[0]), expected[index])


def test_rows_without_logits_skip_the_last_mlp(checkpoint, monkeypatch):
    model = load(checkpoint())
    gated, rows = model.ops.gated, []
    monkeypatch.setattr(model.ops, "gated", lambda x, *rest: (rows.append(len(x.numpy())), gated(x, *rest))[1])
    model.forward([Feed(model.open(), random_tokens(70), chain(70), 2)])
    assert rows == [70, 2]


@pytest.mark.parametrize("family", ["llama", "gpt2", "granitemoehybrid", "t5"])
def test_a_small_pass_is_replayed_without_python_and_has_the_same_bits(checkpoint, family, monkeypatch):
    model = load(checkpoint(family))
    source = 4 if model.max_source else 0

    def forward(length):
        text = random_tokens(length)
        output = model.forward([Feed(model.open((), text[: source + 1]), text, chain(length), 2)], taps=[1, 0, 1])
        return [model.ops.to_numpy(x).tolist() for x in (output.logits[0][0].logits, output.hidden, *output.taps)]

    with monkeypatch.context() as patch:
        patch.setattr("drafttree.models.stack.MOST_REPLAYED_ROWS", 0)
        expected = forward(33)
    forward(9)
    monkeypatch.setattr(model.stack._layers, "run", None)
    assert forward(33) == expected


def test_a_recording_checks_its_inputs_on_every_run():
    ops = open_backend("native", "cpu", 2)
    x = ops.from_numpy(np.eye(3, dtype=np.float32))
    take = ops.record(lambda ops, x, rows: [ops.take(x, rows), x], 2)
    assert [ops.to_numpy(each).argmax(1).tolist() for each in take(x, [2, 0])] == [[2, 0], [0, 1, 2]]
    for inputs in ((x, [3]), (x,), (None, [0]), (x, None)):
        with pytest.raises(ValueError):
            take(*inputs)
    with pytest.raises(ValueError, match="two types"):
        ops.record(lambda ops, x: [ops.take(x, x)], 1)
