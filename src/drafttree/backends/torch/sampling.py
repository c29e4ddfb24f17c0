"""Sampling on the device, with the same rules and the same noise as the native kernels. Only `download` waits."""

import math
from collections.abc import Sequence
from typing import cast

import numpy as np
import torch
from numpy.typing import ArrayLike

from drafttree.backends.ops import Ids, LogitParams, Ranking, Row, SharedPenalties
from drafttree.backends.torch.transfer import send, upload

WORD = 0xFFFFFFFF
COLDEST = 1e-30


def logits_of(row: Row) -> torch.Tensor:
    return cast(torch.Tensor, row.logits)[row.number]


def _scramble(x: torch.Tensor) -> torch.Tensor:
    x = (x ^ x >> 16) * 0x85EBCA6B & WORD
    x = (x ^ x >> 13) * 0xC2B2AE35 & WORD
    return x ^ x >> 16


def gumbel(key: int, size: int, device: torch.device) -> torch.Tensor:
    bits = _scramble((_scramble(torch.arange(size, device=device) ^ (key & WORD)) + (key >> 32)) & WORD)
    uniform = (((bits >> 1).float() + 0.5) * 2.0**-31).clamp(max=1 - 2.0**-24)
    return -torch.log(-torch.log1p(-uniform))


def best(scores: torch.Tensor, count: int) -> torch.Tensor:
    """The ids of the highest scores. `topk` may break ties either way, so the id joins the key."""
    bits = (scores.nan_to_num(-math.inf, math.inf, -math.inf) + 0.0).view(torch.int32).long()
    ordered = torch.where(bits < 0, -(bits & 0x7FFFFFFF), bits)
    return (ordered * 2**31 - torch.arange(len(scores), device=scores.device)).topk(min(count, len(scores))).indices


def soften(scores: torch.Tensor, temperature: float) -> torch.Tensor:
    return ((scores - scores.max()) / max(temperature, COLDEST)).softmax(0).nan_to_num(0.0)


def _keep(scores: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    return torch.full_like(scores, -math.inf).index_copy(0, ids, scores[ids])


def has_penalties(rule: LogitParams) -> bool:
    """Whether `penalized` would change a row."""
    return bool(rule.shared or rule.repeated or rule.biased or rule.allowed)


def _gather(rows: Sequence[Row], vocabulary: int) -> torch.Tensor:
    """A copy of these rows in fp32, cut or padded to the vocabulary."""
    first = cast(torch.Tensor, rows[0].logits)
    scores = torch.full((len(rows), vocabulary), -math.inf, device=first.device)
    if all(row.logits is rows[0].logits for row in rows):
        scores[:, : first.shape[1]] = first[upload([[row.number for row in rows]], first.device)[0], :vocabulary]
    else:
        for own, logits in zip(scores, map(logits_of, rows), strict=True):
            own[: len(logits)] = logits[:vocabulary]
    return scores


def _entries(
    scores: torch.Tensor, parts: Sequence[tuple[int, Sequence[int] | Ids, ArrayLike]]
) -> tuple[torch.Tensor, torch.Tensor]:
    """Indices into the flattened scores, and a value for each. A part is a row, its tokens, and their values."""
    places = [row * scores.shape[1] + np.asarray(tokens, np.int64) for row, tokens, _ in parts]
    values = [np.broadcast_to(np.asarray(own, np.float32), len(tokens)) for _, tokens, own in parts]
    return send(np.concatenate(places), scores.device), send(np.concatenate(values), scores.device)


def penalized(asked: Sequence[tuple[Row, LogitParams]]) -> torch.Tensor:
    """[rows, vocabulary]: the logits after all of each rule that comes before its temperature."""
    rules = [rule for _, rule in asked]
    scores = _gather([row for row, _ in asked], rules[0].vocabulary)
    flat = scores.view(-1)
    shared = [(row, rule.shared) for row, rule in enumerate(rules) if rule.shared is not None]
    own = list(enumerate(rules))
    both: list[tuple[int, SharedPenalties | LogitParams]] = [*shared, *own]
    if repeated := [(row, part.repeated, rules[row].repetition_penalty) for row, part in both if len(part.repeated)]:
        places, penalties = _entries(scores, repeated)
        seen = flat[places]
        flat[places] = torch.where(seen > 0, seen / penalties, seen * penalties)

    # A rule's own biases are written last, so that they replace the shared ones.
    layers = ([(row, part.biased, part.biases) for row, part in parts if len(part.biased)] for parts in (shared, own))
    biased = [_entries(scores, layer) for layer in layers if layer]
    for places, values in [(places, flat[places] + biases) for places, biases in biased]:
        flat[places] = values
    for row, rule in own:
        if rule.allowed:
            bits = np.unpackbits(np.frombuffer(rule.allowed, np.uint8), count=rule.vocabulary, bitorder="little")
            scores[row].masked_fill_(send(bits == 0, scores.device), -math.inf)
    return scores


def apply_rule(row: Row, rule: LogitParams) -> torch.Tensor:
    scores = penalized([(row, rule)])[0]
    if rule.temperature == 0:
        return scores
    if rule.top_k:
        scores = _keep(scores, best(scores, rule.top_k))
    if rule.top_p < 1:
        order = best(scores, rule.vocabulary)
        reached = soften(scores, rule.temperature)[order].cumsum(0) >= rule.top_p
        scores[order[1:]] = scores[order[1:]].masked_fill(reached[:-1], -math.inf)
    if rule.min_p > 0:
        scores = scores.masked_fill(scores < scores.max() + rule.temperature * math.log(rule.min_p), -math.inf)
    return scores


def rank(
    row: Row, rule: LogitParams, key: int, count: int, score_temperature: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """The top `count` ids and their scores. So that the shape is fixed, impossible tokens stay in it, with id -1."""
    scores = apply_rule(row, rule)
    if rule.temperature > 0:
        scores += rule.temperature * gumbel(key, len(scores), scores.device)
    ids = best(scores, count)
    values = soften(scores, score_temperature) if score_temperature else scores
    return ids.where(scores[ids] > -math.inf, -1), values[ids]


def download(found: Sequence[tuple[torch.Tensor, torch.Tensor]]) -> list[Ranking]:
    """Copies rankings to the host in one transfer. Ids go as fp32, which is exact up to 2^24."""
    rows = torch.stack([torch.stack([ids.float(), values]) for ids, values in found]).tolist()
    return [
        ([int(id) for id in ids if id >= 0], [value for id, value in zip(ids, values, strict=True) if id >= 0])
        for ids, values in rows
    ]
