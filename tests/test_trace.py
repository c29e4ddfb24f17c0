"""The trace page, in a real browser."""

from types import MappingProxyType

import pytest
from browsing import chromium

from drafttree import DrafttreeError, Result, SamplingParams, Speculation, Stats
from drafttree.speculation.steps import Node, Step
from drafttree.trace import write_trace


@pytest.fixture
def page():
    with chromium() as browser:
        page = browser.new_page()
        problems = []
        page.on("pageerror", lambda error: problems.append(error))
        page.on("request", lambda request: request.is_navigation_request() or problems.append(request.url))
        yield page
    assert not problems


@pytest.mark.parametrize("method", ["tree", "rsd-s"])
def test_the_page_shows_the_text_and_each_steps_tree(llm, page, tmp_path, method):
    params = SamplingParams(seed=1, temperature=0.6, max_tokens=30, ignore_eos=True)
    chunks = list(llm.stream("Hi", params, Speculation(method, 6), trace=tmp_path / "trace.html"))
    result = chunks[-1].result
    page.goto((tmp_path / "trace.html").as_uri())
    assert page.locator("#text").text_content() == result.text
    assert page.locator("#text [title='draft model']").count() == result.stats.accepted_tokens > 0
    assert page.locator("#text [title='target']").count() == len(chunks)
    drawn = 0
    for chunk in chunks[1:]:
        assert page.locator("g.accepted").count() == 1 + len(chunk.token_ids)
        drawn += page.locator("g").count() - 2
        page.keyboard.press("ArrowRight")
    assert drawn == result.stats.drafted_tokens
    page.locator(".step").nth(2).dispatch_event("click")
    assert page.locator("#step-summary").text_content().startswith("Step 2 of")


def test_model_text_stays_text(page, tmp_path):
    markup = "</script><img src=x onerror=\"document.title='hit'\"><!-- TRACE_DATA &amp; \u2028"

    class Markup:
        special_tokens = MappingProxyType({})

        def decode(self, tokens, **options):
            return markup * len(tokens)

    steps = [Step([Node(1, -1, "", 1.0)], [0], [2], 0)]
    fields = {"logprobs": None, "top_logprobs": None, "stats": Stats()}
    result = Result(text=markup, token_ids=[2], finish_reason="length", seed=0, **fields)
    write_trace(tmp_path / "trace.html", markup, steps, result, Markup())
    page.goto((tmp_path / "trace.html").as_uri())
    assert page.locator("#text").text_content() == page.locator("#title").text_content() == markup
    assert (page.locator("img").count(), page.locator("script").count(), page.title()) == (0, 2, "drafttree trace")


def test_the_command_writes_a_trace(run, llm, tmp_path):
    run("generate", "Hi", "--max-tokens", "5", "--trace", tmp_path / "out.html")
    assert '"steps": [{' in (tmp_path / "out.html").read_text()
    with pytest.raises(DrafttreeError, match="Cannot write the trace"):
        llm.stream("Hi", trace=tmp_path / "absent" / "out.html")
