"""`kv_cache="int8"`: a smaller cache that keeps the promise of the same tokens."""

import pytest
from tiny import outcome, random_tokens

from drafttree import LLM, DrafttreeError, SamplingParams, Speculation

PARAMS = SamplingParams(seed=3, max_tokens=40, logprobs=2, ignore_eos=True)


@pytest.mark.parametrize("family", ["llama", "mistral", "granitemoehybrid", "t5"])
def test_trees_batches_threads_and_prefixes_give_the_same_tokens(checkpoint, family):
    models = checkpoint(family), checkpoint(family, disturb=0.015)
    prompts = [random_tokens(70), random_tokens(5, 1)]
    alone = LLM(*models, kv_cache="int8", threads=1, prefix_cache=False)
    expected = [outcome(alone.generate(prompt, PARAMS, Speculation("plain"))) for prompt in prompts]
    llm = LLM(*models, kv_cache="int8", threads=3)
    for _ in range(2):  # The second time, prompts may come from the prefix cache.
        results = llm.generate_batch(prompts, PARAMS, Speculation("tree", 9))
        assert list(map(outcome, results)) == expected
        assert results[0].stats.accepted_tokens


def test_it_is_smaller_and_close(checkpoint):
    exact, small = (LLM(checkpoint(head_dim=64), None, kv_cache=kv_cache) for kv_cache in ("auto", "int8"))
    assert small._runtime.target.token_bytes / exact._runtime.target.token_bytes == (64 + 4) / 128
    params = SamplingParams(max_tokens=1, prompt_logprobs=0)
    ours, theirs = (llm.generate(random_tokens(60), params).prompt_logprobs[1:] for llm in (small, exact))
    assert ours != theirs
    assert ours == pytest.approx(theirs, abs=0.3)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"kv_cache": "q4"}, "'q4'.*int8"), ({"kv_cache": "int8", "backend": "torch"}, "torch.*kv_cache")],
)
def test_a_type_that_the_back_end_lacks_is_refused(checkpoint, options, message):
    with pytest.raises(DrafttreeError, match=message):
        LLM(checkpoint(), None, **options)
