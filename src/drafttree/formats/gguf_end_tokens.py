"""The tokens that end generation in a GGUF model, by the rules of llama.cpp's `llama-vocab.cpp`.

A file declares only some of them. llama.cpp finds the others by their text, whatever type the file gives them.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

END_TEXTS = {
    "</s>",
    "<EOT>",
    "<end_of_turn>",
    "<end_of_utterance>",
    "<eos>",
    "<turn|>",
    "<|call|>",
    "<|calls|>",
    "<|end_of_text|>",
    "<|endoftext|>",
    "<|end|>",
    "<|eom_id|>",
    "<|eot_id|>",
    "<|eot|>",
    "<|flush|>",
    "<|ifm|im_end|>",
    "<|im_end|>",
    "<|return|>",
    "<|tool_response>",
    "<\uff5cend\u2581of\u2581sentence\uff5c>",
    "[EOS]",
    "[EOT]",
    "[e~[",
    "_<EOT>",
}

# Fill-in-the-middle roles that end generation. Their texts count only if the file declares no id for the role.
FIM_TEXTS = {
    "fim_pad": {"<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"},
    "fim_rep": {"<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"},
    "fim_sep": {"<|file_sep|>", "<|plamo:file_separator|>"},
}
END_ROLES = ("eos", "eot", "eom", *FIM_TEXTS)


class EndTokens(NamedTuple):
    ids: list[int]
    found_by_text: list[int]  # Those that are control tokens, even if the file says otherwise.


def _exceptions(texts: set[str]) -> set[str]:
    """The texts that do not end generation after all, given the `texts` of all candidates."""
    exceptions = set()
    if texts & {"<|call|>", "<|calls|>"} and texts & {"<|return|>", "<|flush|>"}:
        exceptions.add("<|end|>")  # In gpt-oss and Solar, it closes one message of an answer that goes on.
    if texts & {"<|tool_response>", "<|plamo:eos|>"}:
        exceptions.add("</s>")  # In Gemma 4 and PLaMo, it is ordinary text.
    if texts >= {"<eos>", "<end_of_turn>"}:
        exceptions.add("</s>")  # In Gemma 3 it is an HTML tag too, although llama.cpp stops there.
    return exceptions


def find_end_tokens(tokens: Sequence[str], declared: Mapping[str, int]) -> EndTokens:
    """`declared` maps a role, such as "eos", to the id that the file gives it."""
    texts = END_TEXTS.union(*(texts for role, texts in FIM_TEXTS.items() if role not in declared))
    by_text = {id for id, token in enumerate(tokens) if token in texts}
    candidates = by_text | {declared[role] for role in END_ROLES if role in declared}
    exceptions = _exceptions({tokens[id] for id in candidates})
    ids = {id for id in candidates if tokens[id] not in exceptions}
    return EndTokens(sorted(ids), sorted(ids & by_text))
