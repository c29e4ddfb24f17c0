"""How close texts are to their references. Needs the `score` extra."""

from collections.abc import Sequence
from statistics import fmean

from rouge_score.rouge_scorer import RougeScorer
from sacrebleu.metrics.bleu import BLEU


def score(texts: Sequence[str], references: Sequence[str]) -> dict[str, float]:
    """Corpus BLEU, and the mean F-measure of ROUGE-L. Both are out of 100."""
    scorer = RougeScorer(["rougeL"], use_stemmer=True)
    rouges = (
        scorer.score(reference, text)["rougeL"].fmeasure for text, reference in zip(texts, references, strict=True)
    )
    return {"bleu": BLEU().corpus_score(texts, [references]).score, "rouge_l": 100 * fmean(rouges)}
