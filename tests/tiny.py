"""Tiny random checkpoints, written by transformers, and ways to look at them."""

import json
import shutil

import numpy as np
import tokenizers
import torch
import transformers
from scipy.stats import chisquare

from drafttree.models.base import Feed, chain

END = 0
VOCABULARY = 258  # The end token, a start token and one token per byte.
TEMPLATE = (
    "{% for m in messages %}{{ bos_token }}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}{{ bos_token }}{{ speaker | default('assistant') }}:{% endif %}"
)
SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 48,
    "intermediate_size": 72,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 12,
    "max_position_embeddings": 512,
    "initializer_range": 0.15,
    "bos_token_id": 1,
    "eos_token_id": END,
}

transformers.logging.disable_progress_bar()


def byte_tokenizer(reverse=False):
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet(), reverse=reverse)
    core = tokenizers.Tokenizer(tokenizers.models.BPE({t: i for i, t in enumerate(["</s>", "<s>", *alphabet])}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    core.add_special_tokens(["</s>", "<s>"])
    return core


def make_checkpoint(
    folder,
    family,
    dtype="bfloat16",
    seed=0,
    disturb=0.0,
    shard="1GB",
    reverse=False,
    template=TEMPLATE,
    markers=(),
    **config,
):
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **SHAPE | config))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:  # Norms start at one and biases at zero, which would hide a mix-up.
                parameter += 0.15 * torch.randn_like(parameter)
        for parameter in model.parameters():
            parameter += disturb * torch.randn_like(parameter)
    model.to(getattr(torch, dtype)).save_pretrained(folder, max_shard_size=shard)
    core = byte_tokenizer(reverse)
    core.add_special_tokens(list(markers))
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=template
    )
    tokenizer.save_pretrained(folder)
    return folder


def edited_copy(folder, target, file="config.json", **changes):
    shutil.copytree(folder, target, dirs_exist_ok=True)
    (target / file).write_text(json.dumps(json.loads((target / file).read_text()) | changes))
    return target


def reference_model(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def reference_logprobs(model, tokens):
    with torch.no_grad():
        return model(torch.tensor([list(tokens)])).logits[0].log_softmax(-1).numpy()


def log_softmax(logits):
    return torch.tensor(logits).log_softmax(-1).numpy()


def as_array(model, rows):
    return np.stack([model.ops.to_numpy(row.logits)[row.number] for row in rows])


def read_text(model, state, tokens):
    """Feeds and commits a run of tokens, and returns their logits."""
    (rows,) = model.forward([Feed(state, tokens, chain(len(tokens)), len(tokens))])
    model.commit(state, range(len(tokens)))
    return as_array(model, rows)


def random_tokens(count, seed=0):
    return np.random.default_rng(seed).integers(2, VOCABULARY, count).tolist()


def outcome(result):
    """Everything about a result that speculation must not change."""
    counts = result.stats.prompt_tokens, result.stats.decode_tokens
    logprobs = result.logprobs, result.top_logprobs, result.prompt_logprobs, result.prompt_top_logprobs
    return result.text, result.token_ids, logprobs, result.message, result.finish_reason, counts


def pages_in_use(llm):
    return sum(model.cache.pages_in_use for model in llm._engine.models)


def p_value(counts, probabilities):
    """Pools the cells that are too rare for the test."""
    counts, expected = np.array(counts), np.array(probabilities, np.float64)
    expected *= counts.sum() / expected.sum()
    rare = expected < 5
    if rare.any():
        counts, expected = (np.append(x[~rare], x[rare].sum()) for x in (counts, expected))
    return chisquare(counts, expected).pvalue
