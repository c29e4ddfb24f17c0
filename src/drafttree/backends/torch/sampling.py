"""Sampling on the device, with the same rules and the same noise as the native kernels."""

import math

import numpy as np
import torch

from drafttree.backends.ops import Row, Rule

WORD = 0xFFFFFFFF
COLDEST = 1e-30


def _scramble(x: torch.Tensor) -> torch.Tensor:
    x = (x ^ x >> 16) * 0x85EBCA6B & WORD
    x = (x ^ x >> 13) * 0xC2B2AE35 & WORD
    return x ^ x >> 16


def gumbel(key: int, size: int, device: torch.device) -> torch.Tensor:
    bits = _scramble((_scramble(torch.arange(size, device=device) ^ (key & WORD)) + (key >> 32)) & WORD)
    uniform = (((bits >> 1).float() + 0.5) * 2.0**-31).clamp(max=1 - 2.0**-24)
    return -torch.log(-torch.log1p(-uniform))


def best(scores: torch.Tensor, count: int) -> torch.Tensor:
    """The ids of the highest finite scores. Ties go to the lower id, which `topk` does not promise."""
    if count == 0:
        return torch.zeros(0, dtype=torch.long, device=scores.device)
    least = scores.topk(min(count, len(scores))).values[-1]
    ids = ((scores >= least) & (scores > -math.inf)).nonzero()[:, 0]
    return ids[scores[ids].argsort(descending=True, stable=True)[:count]]


def soften(scores: torch.Tensor, temperature: float) -> torch.Tensor:
    return ((scores - scores.max()) / max(temperature, COLDEST)).softmax(0).nan_to_num(0.0)


def _keep(scores: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    return torch.full_like(scores, -math.inf).index_copy(0, ids, scores[ids])


def apply_rule(row: Row, rule: Rule) -> torch.Tensor:
    logits = row.logits[row.number, : rule.vocabulary]
    scores = torch.full((rule.vocabulary,), -math.inf, device=logits.device)
    scores[: len(logits)] = logits
    if rule.repeated:
        seen = scores[list(rule.repeated)]
        scores[list(rule.repeated)] = torch.where(
            seen > 0, seen / rule.repetition_penalty, seen * rule.repetition_penalty
        )
    if rule.biased:
        scores[list(rule.biased)] += torch.tensor(rule.biases, device=scores.device)
    if rule.allowed:
        bits = np.unpackbits(np.frombuffer(rule.allowed, np.uint8), count=rule.vocabulary, bitorder="little")
        scores = scores.masked_fill(torch.as_tensor(bits == 0, device=scores.device), -math.inf)
    if rule.temperature == 0:
        return scores
    if rule.top_k:
        scores = _keep(scores, best(scores, rule.top_k))
    if rule.top_p < 1:
        order = best(scores, rule.vocabulary)
        mass = soften(scores, rule.temperature)[order].cumsum(0)
        scores = _keep(scores, order[: int((mass < rule.top_p).sum()) + 1])
    if rule.min_p > 0:
        scores = scores.masked_fill(scores < scores.max() + rule.temperature * math.log(rule.min_p), -math.inf)
    return scores
