"""The step of `auto` that docs/architecture.md works through, run on the real policy and controller."""

from pathlib import Path
from types import SimpleNamespace

from drafttree.speculation.control.acceptance import AcceptanceStats, RequestAcceptance
from drafttree.speculation.control.controller import Controller, Goodput
from drafttree.speculation.control.costs import PassCost, StepLoad
from drafttree.speculation.draft import Draft, DraftLimits, Guess
from drafttree.speculation.policies import auto

PAGE = (Path(__file__).parent.parent / "docs/architecture.md").read_text()
TARGET_MS = [100, 102, 104, 106, 136, 138, 140, 142, 172]
DRAFTER_MS = [10, 11, 12, 13, 14, 15]
RETRIEVED = {(): {"Paris": 0.45}}
DRAFTED = {
    (): {"Paris": 0.6, "the": 0.25, "a": 0.1},
    ("Paris",): {".": 0.5, ",": 0.35},
}


def test_the_worked_step(monkeypatch):
    controller = Controller(PassCost([ms / 1000 for ms in TARGET_MS]), PassCost([ms / 1000 for ms in DRAFTER_MS]))
    goodput = Goodput(tokens=2.0, time=1.0)
    costs = controller.costs(StepLoad(requests=1), goodput)

    def ranks(asked, count, score_temperature):
        return [(list(top), list(top.values())) for top in (DRAFTED[path] for _, path in asked)]

    def guess(text, path):
        return [Guess(token, prior, "retrieval") for token, prior in RETRIEVED.get(path, {}).items()]

    sampler = SimpleNamespace(tokens=["is"], constraint=None, end_tokens=(), ranks=ranks)
    draft = Draft(sampler, DraftLimits(budget=63, depth=32, max_scored_depth=32), costs)
    rows, gains = [], auto._scoring_gains

    def name(node):
        return f"`{' '.join(draft.tree.paths[node])}`" if node else "root"

    def noting_gains(draft, acceptance, nodes):
        found = gains(draft, acceptance, nodes)
        offers = ", ".join(f"{name(node)} {gain:.2f}" for node, gain in zip(nodes, found, strict=True))
        rows.append(f"| {draft.passes + 1} | {draft.min_path_prob():.2f} | {offers} |")
        return found

    monkeypatch.setattr(auto, "_scoring_gains", noting_gains)
    retrieval, draft_ms = SimpleNamespace(name="retrieval", guess=guess), 0
    for nodes in auto.grow_auto(draft, 6, [retrieval], RequestAcceptance(AcceptanceStats())):
        rows[-1] += f" {', '.join(map(name, nodes))} |"
        draft.add_logits(nodes, [None] * len(nodes))
        draft_ms += DRAFTER_MS[len(nodes) - 1]
    (chosen,) = controller.choose(costs, goodput, [draft], draft_ms / 1000)

    tokens = 1.0
    for count, node in enumerate(draft.best(), 1):
        tokens += draft.path_probs[node]
        ms, verified = draft_ms + TARGET_MS[count], "Yes" if node in chosen else "No"
        speed = f"{tokens:.2f} | {ms} | {1000 * tokens / ms:.1f}"
        rows.append(f"| {name(node)} | {draft.path_probs[node]:.2f} | {speed} | {verified} |")
    assert len(rows) == 7
    assert [row for row in rows if row not in PAGE] == []
