"""Models that transformers runs for us, and what the torch back end does to suit a GPU."""

import warnings

import pytest
import torch
from driving import chunks_of, make_request
from test_faults import PLAIN, PROMPT, vary
from test_models import errors_against_transformers, load
from tiny import outcome, pages_in_use, random_tokens, read_text, reference_model
from torch.utils._python_dispatch import TorchDispatchMode

from drafttree import LLM, DrafttreeError, SamplingParams, Speculation
from drafttree.models.adapter.paged import PagedAdapter
from drafttree.models.base import Feed

pytestmark = pytest.mark.filterwarnings("ignore:.*runs through transformers")

PARAMS = vary(logprobs=None, max_tokens=16)
TREES = {
    "gemma2": {"sliding_window": 6, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 5.0},
    "olmo2": {"pad_token_id": 1},
    "olmoe": {"num_experts": 4, "num_experts_per_tok": 2},
    "llama": {"hidden_act": "gelu"},
}


@pytest.mark.parametrize("family", TREES)
def test_trees_match_transformers(checkpoint, family):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*(chains only|without speculation)")
        assert errors_against_transformers(checkpoint(family, dtype="float32", **TREES[family]), "torch").max() < 1e-3


def test_an_adapted_pair_speculates_batches_and_reuses_prefixes(checkpoint):
    llm = LLM(*(checkpoint("gemma2", dtype="float32", **TREES["gemma2"], disturb=d) for d in (0, 0.01)), device="cpu")
    prompts, methods = [PROMPT, PROMPT[:20], [5]] * 2, ["auto", "tree", "chain", "staged", "lookup", "rasd"]
    expected = [outcome(llm.generate(prompt, PARAMS, PLAIN)) for prompt in prompts]
    batch = llm.generate_batch(prompts, PARAMS, [Speculation(method) for method in methods])
    assert list(map(outcome, batch)) == expected
    assert (batch[1].stats.accepted_tokens > 3, batch[1].stats.cached_tokens, pages_in_use(llm)) == (True, 19, 0)


def test_a_model_that_takes_no_tree_mask_gets_chains(checkpoint):
    folder = checkpoint("bloom", dtype="float32")
    with pytest.warns(UserWarning, match="verifies chains only: under a tree mask"):
        llm = LLM(folder, folder, device="cpu")
        assert errors_against_transformers(folder, "torch").max() < 1e-3
    request = make_request(llm, PROMPT * 2, PARAMS)
    steps = request.drafting.steps
    *_, last = chunks_of(llm, request)
    assert outcome(last.result) == outcome(llm.generate(PROMPT * 2, PARAMS, PLAIN))
    assert all([node.parent for node in step.nodes] == list(range(-1, len(step.nodes) - 1)) for step in steps)


def test_faults_that_only_long_texts_show_are_known_by_name(checkpoint):
    with pytest.warns(UserWarning, match="chains only.*attention_layers"):
        load(checkpoint("gpt_neo", attention_types=[[["global", "local"], 1]], num_layers=2, num_heads=4), "torch")
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 6, "long_factor": [4.0] * 6}
    folder = checkpoint("phi3", hidden_act="gelu", rope_parameters=rope, original_max_position_embeddings=128)
    assert load(folder, "torch").max_context == 128


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize(
    ("family", "verifies"),
    [("gemma2", "trees"), ("olmoe", "trees"), ("bloom", "chains"), ("mpt", "chains"), ("mamba", "nothing")],
)
def test_a_16_bit_model_keeps_its_type_and_what_it_can_verify(checkpoint, family, verifies, dtype):
    llm = LLM(checkpoint(family, dtype=dtype, **TREES.get(family, {})), device="cpu")
    model = llm._runtime.target
    assert (model.verifies, model.pass_bytes) == (verifies, 2 * model.pass_weights)
    assert len(llm.generate(PROMPT, vary(max_tokens=16, ignore_eos=True)).token_ids) == 16


def test_a_fault_that_is_smaller_than_the_rounding_of_bf16_is_found(checkpoint, monkeypatch):
    kept_logits = PagedAdapter._kept_logits
    monkeypatch.setattr(
        PagedAdapter,
        "_kept_logits",
        lambda self, feeds: kept_logits(self, feeds) * (1 + 0.02 * (self.verifies == "trees")),
    )
    with pytest.warns(UserWarning, match=r"chains only: under a tree mask, its logits are off by 1\.\d%"):
        load(checkpoint("olmo2"), "torch")


def test_a_model_that_overflows_in_fp16_runs_in_fp32(checkpoint):
    with pytest.warns(UserWarning, match="overflows in fp16, and runs in fp32"):
        model = load(checkpoint("olmo2", dtype="float16", initializer_range=100.0), "torch")
    assert model.pass_bytes == 4 * model.pass_weights


def test_the_check_catches_a_mask_that_is_silently_wrong(checkpoint, monkeypatch):
    masks = PagedAdapter._masks
    monkeypatch.setattr(
        PagedAdapter,
        "_masks",
        lambda self, seen, *rest: masks(self, seen.cumsum(1)[:, -1:] >= seen.cumsum(1) + ~seen, *rest),
    )
    with pytest.warns(UserWarning, match="chains only: under a tree mask, its logits are off by"):
        load(checkpoint("olmoe", dtype="float32", **TREES["olmoe"]), "torch")


def test_a_model_that_cannot_take_tokens_back_decodes_plainly(checkpoint):
    folder, prompt = checkpoint("mamba", dtype="float32"), random_tokens(200)
    with pytest.warns(UserWarning, match="decodes without speculation: when rejected"):
        llm = LLM(folder, device="cpu")
    expected = reference_model(folder).generate(torch.tensor([prompt]), max_new_tokens=8, do_sample=False)
    assert llm.generate(prompt, SamplingParams(temperature=0, max_tokens=8)).token_ids == expected[0, 200:].tolist()
    with pytest.raises(DrafttreeError, match="cannot verify drafts"):
        llm.generate(prompt, PARAMS, Speculation("lookup"))


def test_the_native_back_end_names_what_would_work(checkpoint, monkeypatch):
    folder = checkpoint("olmoe", dtype="float32", **TREES["olmoe"])
    with pytest.raises(DrafttreeError, match=r"olmoe.*backend='torch'"):
        LLM(folder, backend="native")
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    with pytest.raises(DrafttreeError, match=r"olmoe.*pip install 'drafttree\[torch\]'"):
        LLM(folder)


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        self.calls.append((str(function), [tuple(x.shape) for x in arguments if isinstance(x, torch.Tensor)]))
        return function(*arguments, **options or {})


@pytest.mark.parametrize("family", ["llama", "gpt2", "t5"])
def test_passes_with_as_many_rows_run_the_same_ops_on_the_same_shapes(checkpoint, family):
    model, records = load(checkpoint(family), "torch"), []
    read_text(model, state := model.open((), [5] * 10), [5] * 200, 9 * bool(model.max_source))
    model.free(state)  # The cache has grown by now.
    for length, parents in ((20, [-1, 0, 1, 2, 3]), (90, [-1, 0, 0, 2, 1])):
        read_text(model, state := model.open((), [5] * 10), [5] * length, 9 * bool(model.max_source))
        with Recorder() as recorder:
            model.forward([Feed(state, random_tokens(5, length), parents, 5)])
        records.append(recorder.calls)
        model.free(state)
    assert records[0] == records[1]


@pytest.mark.parametrize("family", ["llama", "granitemoehybrid"])
@pytest.mark.slow
def test_the_host_waits_once_per_pass(checkpoint, family, monkeypatch):
    llm = LLM(checkpoint(family), checkpoint(family, disturb=0.01), backend="torch", device="cpu")
    params = vary(logprobs=None, top_k=30, top_p=0.9, min_p=0.01, repetition_penalty=1.2)
    expected, waits, tolist = llm.generate(PROMPT, params, Speculation("tree")), [], torch.Tensor.tolist
    monkeypatch.setattr(llm._runtime.ops, "remote", True)
    monkeypatch.setattr(torch.Tensor, "tolist", lambda self: (waits.append(self), tolist(self))[1])
    monkeypatch.setattr(torch.Tensor, "cpu", None)
    with Recorder() as recorder:
        result = llm.generate(PROMPT, params, Speculation("tree"))
    assert outcome(result) == outcome(expected)
    assert len(waits) <= 1 + result.stats.decode_passes + result.stats.draft_passes
    assert not [name for name, _ in recorder.calls if "_local_scalar" in name or "nonzero" in name]
