"""Models from the hub, through its real client: a cache that is whole, partial, stale or damaged, and each refusal."""

import json
import re
import shutil

import huggingface_hub
import pytest
from gguf_files import write_gguf
from mock_hub import TOKEN
from tiny import TEMPLATE, outcome

from drafttree import LLM, DrafttreeError, SamplingParams, Speculation

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

NAME = "owner/tiny"
CHAT = [{"role": "user", "content": "Hi"}]
WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
STALE_INDEX = json.dumps({"weight_map": {"lm_head.weight": "model-00001-of-00002.safetensors"}}).encode()
OPTIONAL = {
    "generation_config.json": b'{"max_new_tokens": 3}',
    "special_tokens_map.json": b'{"pad_token": "</s>"}',
    "additional_chat_templates/tool_use.jinja": TEMPLATE.encode() + b"{# For tools. #}",
}
ESSENTIAL = ["config.json", "tokenizer.json", WEIGHTS]
SETTINGS = ["tokenizer_config.json", "chat_template.jinja", *OPTIONAL]


def answer(model=NAME, **options):
    params = SamplingParams(seed=0, ignore_eos=True, max_tokens=6)
    return outcome(LLM(model, **options).generate(CHAT, params, Speculation("auto" if "draft" in options else "plain")))


@pytest.fixture(scope="module")
def local_answer(checkpoint):
    return answer(checkpoint())


@pytest.fixture
def expected(hub, checkpoint, local_answer):
    """Publishes a model and caches it. Returns its answer."""
    hub.publish(NAME, checkpoint(), OPTIONAL)
    assert answer() == local_answer
    hub.clear_log()
    return local_answer


@pytest.fixture(params=["variable", "drops", 503])
def go_offline(request, hub, monkeypatch):
    def switch(offline=True):
        if request.param == "variable":
            monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", offline)
        else:
            hub.outage = request.param if offline else None

    return switch


def remove(path):
    path.resolve().unlink()
    path.unlink()


def forget_listing(hub):
    """Leaves only the files, as in a cache that an older client filled."""
    for folder in ("trees", ".no_exist"):
        shutil.rmtree(hub.cached(NAME).parent.parent / folder, ignore_errors=True)


def truncate(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def test_a_whole_cache_needs_no_network(hub, expected):
    assert answer() == answer(revision=hub.refs[NAME]["main"]) == expected
    assert hub.requests == []


def test_a_cache_without_a_listing_is_checked_once(hub, expected, checkpoint):
    hub.publish(NAME, checkpoint())
    answer(revision="main")
    forget_listing(hub)
    hub.clear_log()
    assert answer() == expected
    assert hub.requests
    hub.clear_log()
    assert answer() == expected
    assert hub.requests == []


def test_offline_a_cache_without_a_listing_loads_quietly(hub, checkpoint, go_offline):
    hub.publish(NAME, checkpoint())
    expected = answer()
    forget_listing(hub)
    go_offline()
    assert answer() == expected


@pytest.mark.parametrize("listed", [True, False])
@pytest.mark.parametrize("file", ESSENTIAL + SETTINGS)
def test_a_missing_file_is_fetched(hub, expected, file, listed):
    remove(hub.cached(NAME) / file)
    if not listed:
        forget_listing(hub)
    assert answer() == expected
    assert hub.downloads == [file]


def test_a_cache_that_another_program_filled_in_part(hub, checkpoint):
    hub.publish(NAME, checkpoint(), OPTIONAL)
    for file in [*ESSENTIAL, "tokenizer_config.json"]:
        huggingface_hub.hf_hub_download(NAME, file)
    assert len(LLM(NAME).generate(CHAT, SamplingParams(ignore_eos=True)).token_ids) == 3


def test_a_missing_shard_is_fetched(hub, checkpoint):
    hub.publish(NAME, checkpoint(shard="20KB"))
    expected = answer()
    for file in (INDEX, min(hub.cached(NAME).glob("*.safetensors")).name):
        remove(hub.cached(NAME) / file)
        hub.clear_log()
        assert answer() == expected
        assert hub.downloads == [file]


@pytest.mark.parametrize("listed", [True, False])
@pytest.mark.parametrize("file", ["chat_template.jinja", "generation_config.json", "tokenizer_config.json"])
@pytest.mark.thorough(every=5)
def test_offline_missing_settings_get_a_warning(hub, expected, go_offline, file, listed):
    remove(hub.cached(NAME) / file)
    if not listed:
        forget_listing(hub)
    go_offline()
    with pytest.warns(UserWarning, match=f"without {file}"):
        LLM(NAME)
    go_offline(False)
    assert answer() == expected


@pytest.mark.parametrize("file", ESSENTIAL)
def test_offline_a_missing_essential_file_is_named(hub, expected, go_offline, file):
    remove(hub.cached(NAME) / file)
    go_offline()
    with pytest.raises(DrafttreeError, match=f"cache lacks {file} of {NAME}"):
        LLM(NAME)


def test_completing_a_cache_does_not_update_the_model(hub, expected, checkpoint):
    remove(hub.cached(NAME) / "chat_template.jinja")
    hub.publish(NAME, checkpoint(seed=1))
    assert answer() == expected
    assert answer(revision="main") == answer() == answer(checkpoint(seed=1)) != expected


def test_a_partial_cache_of_a_commit_that_is_gone_moves_to_the_newest(hub, expected, checkpoint):
    remove(hub.cached(NAME) / "chat_template.jinja")
    gone = hub.refs[NAME]["main"]
    hub.publish(NAME, checkpoint(seed=1))
    del hub.commits[gone]
    assert answer() == answer(checkpoint(seed=1))


def test_a_refused_update_leaves_the_cached_model_in_use(hub, expected, checkpoint):
    hub.publish(NAME, checkpoint(), {"config.json": b'{"model_type": "parrot"}'})
    with pytest.raises(DrafttreeError, match="parrot"):
        LLM(NAME, revision="main")
    assert answer() == expected


def test_offline_a_cached_branch_is_used(hub, checkpoint):
    hub.publish(NAME, checkpoint(), branch="refs/pr/1")
    expected = answer(revision="refs/pr/1")
    hub.outage = "drops"
    with pytest.warns(UserWarning, match="newer"):
        assert answer(revision="refs/pr/1") == expected


@pytest.mark.parametrize("text", [b"", b"\0" * 40, b"\xff", b"f" * 40])
def test_a_damaged_ref_is_written_again(hub, expected, text):
    (hub.cached(NAME).parent.parent / "refs/main").write_bytes(text)
    assert answer() == expected
    assert hub.downloads == []
    hub.clear_log()
    assert answer() == expected
    assert hub.requests == []


DAMAGES = {
    "truncated": truncate,
    "empty": lambda path: path.write_bytes(b""),
    "zeroed": lambda path: path.write_bytes(bytes(path.stat().st_size)),
    "replaced": lambda path: (path.unlink(), path.write_bytes(b"\xff")),
}


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize("file", [*ESSENTIAL, "tokenizer_config.json", "chat_template.jinja", "generation_config.json"])
@pytest.mark.thorough(every=5)
def test_a_damaged_file_is_downloaded_again(hub, expected, file, damage):
    DAMAGES[damage](hub.cached(NAME) / file)
    with pytest.warns(UserWarning, match=f"{file} .* damaged") as caught:
        assert answer() == expected
    assert len(caught) == 1
    assert answer() == expected
    assert hub.downloads == [file]


def test_several_damaged_files_are_repaired_in_one_load(hub, checkpoint):
    hub.publish(NAME, checkpoint(shard="20KB"))
    expected = answer()
    for path in hub.cached(NAME).iterdir():
        truncate(path)
    with pytest.warns(UserWarning, match="damaged"):
        assert answer(draft=NAME) == expected


def test_a_snapshot_given_by_its_path_is_repaired_too(hub, expected):
    truncate(hub.cached(NAME) / WEIGHTS)
    with pytest.warns(UserWarning, match="damaged"):
        assert answer(hub.cached(NAME)) == expected


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_part_of_a_gguf_model_is_downloaded_again(hub, checkpoint, tmp_path, damage):
    (tmp_path / "remote/q").mkdir(parents=True)
    write_gguf(checkpoint(), tmp_path / "remote/q/m.gguf", split_max_tensors=12)
    hub.publish(NAME, tmp_path / "remote")
    name = f"{NAME}:q/m-00001-of-00002.gguf"
    expected = answer(name)
    DAMAGES[damage](hub.cached(NAME) / "q/m-00002-of-00002.gguf")
    hub.clear_log()
    with pytest.warns(UserWarning, match="damaged"):
        assert answer(name) == expected
    assert hub.downloads == ["q/m-00002-of-00002.gguf"]


def test_a_trained_drafter_that_fails_its_checksum_is_downloaded_again(hub, checkpoint, trained):
    hub.publish(NAME, trained("redrafter")[0])
    LLM(checkpoint(), NAME)
    path = hub.cached(NAME) / WEIGHTS
    whole = path.read_bytes()
    path.write_bytes(whole[:-1] + bytes([whole[-1] ^ 1]))
    with pytest.warns(UserWarning, match="damaged"):
        LLM(checkpoint(), NAME)
    assert path.read_bytes() == whole


def test_offline_a_damaged_file_is_named_and_repaired_later(hub, expected, go_offline):
    truncate(hub.cached(NAME) / WEIGHTS)
    go_offline()
    with pytest.raises(DrafttreeError, match=f"{WEIGHTS} .* damaged.*(HF_HUB_OFFLINE|connection|later)"):
        LLM(NAME)
    go_offline(False)
    with pytest.warns(UserWarning, match="damaged"):
        assert answer() == expected


def test_damage_in_a_commit_that_is_gone_has_a_remedy(hub, expected, checkpoint):
    truncate(hub.cached(NAME) / "config.json")
    gone = hub.refs[NAME]["main"]
    hub.publish(NAME, checkpoint())
    del hub.commits[gone]
    with pytest.raises(DrafttreeError, match="give 'main'"):
        LLM(NAME)
    with pytest.warns(UserWarning, match="damaged"):
        assert answer(revision="main") == expected


def test_a_file_that_is_damaged_on_the_hub_is_not_downloaded_over_and_over(hub, checkpoint):
    hub.publish(NAME, checkpoint(), {WEIGHTS: (checkpoint() / WEIGHTS).read_bytes()[:-1]})
    for _ in range(2):
        with pytest.raises(DrafttreeError, match=r"hub's own copy.*another revision"):
            LLM(NAME)
    assert hub.downloads.count(WEIGHTS) == 1
    hub.publish(NAME, checkpoint())
    assert answer(revision="main") == answer(checkpoint())


def test_an_edit_in_the_cache_is_kept_and_the_warning_says_how_to_undo_it(hub, expected):
    (hub.cached(NAME) / "chat_template.jinja").write_text("{% generation %}Edited{% endgeneration %}")
    with pytest.warns(UserWarning, match="chat_template.jinja .* differs") as caught:
        llm = LLM(NAME)
    assert llm.encode(CHAT) == llm.encode("Edited")
    assert hub.requests == []
    blob = (hub.cached(NAME) / "chat_template.jinja").resolve()
    assert f"delete {blob}" in str(caught[0].message)
    blob.unlink()
    assert answer() == expected


@pytest.mark.parametrize("index", [STALE_INDEX, b"{"])
def test_a_stale_index_beside_a_single_file(hub, checkpoint, index):
    hub.publish(NAME, checkpoint(), {INDEX: index})
    assert answer() == answer(checkpoint())
    hub.clear_log()
    answer()
    assert hub.requests == []


def test_a_stale_index_that_is_in_the_cache_already(hub, checkpoint):
    hub.publish(NAME, checkpoint(), {INDEX: STALE_INDEX})
    huggingface_hub.snapshot_download(NAME, ignore_patterns=WEIGHTS)
    assert answer() == answer(checkpoint())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"tokenizer.json": None}, "has no tokenizer.json"),
        ({"config.json": None}, "has no config.json"),
        ({"config.json": b'{"model_type": "parrot"}'}, "parrot"),
        ({WEIGHTS: None, "pytorch_model.bin": b"x"}, "never loads pickles"),
        ({WEIGHTS: None, "consolidated.safetensors": b"x"}, f"has no {WEIGHTS}"),
        ({WEIGHTS: None, INDEX: STALE_INDEX, "other.safetensors": b"x"}, "lacks model-00001-of-00002.safetensors"),
        ({WEIGHTS: None, "tiny-Q8_0.gguf": b"x"}, f"{NAME}:tiny-Q8_0.gguf .* hub's own copy"),
        ({WEIGHTS: b"broken"}, f"{WEIGHTS} is damaged.* hub's own copy"),
        ({WEIGHTS: b"\2\0\0\0\0\0\0\0[]"}, f"{WEIGHTS} is damaged.* hub's own copy"),
    ],
)
def test_a_model_that_cannot_load_is_refused_before_its_weights_download(hub, checkpoint, changes, message):
    hub.publish(NAME, checkpoint(), changes)
    with pytest.raises(DrafttreeError, match=message):
        LLM(NAME)
    assert [file for file in hub.downloads if not file.endswith((".json", ".jinja"))] == []
    hub.publish(NAME, checkpoint())  # The owner mends it.
    assert answer() == answer(checkpoint())


def test_each_failure_has_its_own_message(hub, checkpoint, monkeypatch):
    def refusal(name=NAME, **options):
        with pytest.raises(DrafttreeError, match=name.split(":")[0]) as caught:
            LLM(name, **options)
        return str(caught.value)

    hub.publish(NAME, checkpoint(), {"m.gguf": b"GGUF"})
    hub.gated.add(NAME)
    messages = {
        "accept its terms": [refusal(), refusal(f"{NAME}:m.gguf")],
        "no such model": [refusal("owner/absent"), refusal("owner/absent:m.gguf")],
        "no revision 'v9'": [refusal(revision="v9"), refusal(f"{NAME}:m.gguf", revision="v9")],
        "not a valid name": [refusal("not a name!")],
    }
    for outage, phrase in (("drops", "your connection"), (503, "answered 503"), (404, "answered 404 for 'main'")):
        hub.outage = outage
        messages[phrase] = [refusal()]
    with monkeypatch.context() as patch:
        patch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        messages["HF_HUB_OFFLINE"] = [refusal()]
    for phrase, own in messages.items():
        assert [message for group in messages.values() for message in group if phrase in message] == own
    hub.outage = None
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    assert answer() == answer(checkpoint())


def test_a_cache_that_cannot_be_written(hub, checkpoint):
    hub.publish(NAME, checkpoint())
    hub.cache.write_text("A file is in the way.")
    with pytest.raises(DrafttreeError, match=f"{re.escape(str(hub.cache))}.*HF_HUB_CACHE"):
        LLM(NAME)
