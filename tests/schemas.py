"""Schemas as pydantic and zod write them, each with documents that are valid and documents that are not."""

import datetime
import decimal
import enum
import pathlib
import uuid
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, HttpUrl

TEXTS = ["", "Kraków", 'a "b" \\ c/d', "line\none\ttab", "東京 😀", "\x00\x1f\x7f", "<a href='x'>&</a>"]
SAFE = 2**53 - 1


class Unit(enum.Enum):
    CELSIUS = "°C"
    KELVIN = "K"


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: Annotated[int, Field(ge=1, le=9)] = 9


class Dog(BaseModel):
    kind: Literal["dog"]
    good: bool | None = None


class Pets(BaseModel):
    pets: list[Annotated[Cat | Dog, Field(discriminator="kind")]]


class Folder(BaseModel):
    name: str
    folders: list["Folder"] = []


class Reading(BaseModel):
    place: Annotated[str, Field(min_length=2, max_length=6)]
    degrees: Annotated[float, Field(gt=-273.15, le=1e4)]
    unit: Unit = Unit.CELSIUS
    share: Annotated[float, Field(ge=0, le=1)] | None = None
    step: Annotated[int, Field(multiple_of=5)] = 0
    größe: Literal[1, 2.5, True, None] = None


class Formats(BaseModel):
    when: datetime.datetime | None = None
    day: datetime.date | None = None
    id: uuid.UUID | None = None
    link: HttpUrl | None = None
    file: pathlib.Path | None = None
    price: decimal.Decimal | None = None
    either: datetime.date | str = ""


class Collections(BaseModel):
    pair: tuple[int, str] | None = None
    tags: set[str] = set()
    few: Annotated[list[int], Field(min_length=2, max_length=3)] = [1, 2]
    scores: dict[str, float] = {}
    by_unit: dict[Unit, int] = {}
    by_code: dict[Annotated[str, Field(pattern="^x-")], int] = {}
    anything: Any = None


class Open(BaseModel):
    model_config = ConfigDict(extra="allow")
    count: int


def record(properties, required=(), **more):
    return {"type": "object", "properties": properties, "required": list(required), **more}


def text(**keywords):
    return {"type": "string", **keywords}


WIDE = {f"key{number}": {"type": "boolean"} for number in range(90)}

# Each is a schema, valid documents, and invalid ones.
CASES = {
    "strings": (text(), TEXTS, [1, None]),
    "tagged union": (
        Pets.model_json_schema(),
        [{"pets": []}, {"pets": [{"lives": 3, "kind": "cat"}, {"kind": "dog", "good": None}]}],
        [{}, {"pets": [{"kind": "dog", "lives": 3}]}, {"pets": [{"kind": "cat", "lives": 10}]}, {"pets": [{}]}],
    ),
    "recursion": (
        Folder.model_json_schema(),
        [{"name": name, "folders": [{"name": "a", "folders": [{"name": "b"}]}]} for name in TEXTS],
        [{"name": "a", "folders": [{}]}, {"name": "a", "invented": 1}],
    ),
    "bounds": (
        Reading.model_json_schema(),
        [
            {"place": "Kraków", "degrees": -273.14, "unit": "°C", "share": 1e-07, "step": -15, "größe": 2.5},
            {"place": "😀😀", "degrees": 10000.0, "share": 1.0, "größe": True},
            {"place": "\n\n\n\n\n\n", "degrees": -0.5, "share": 0, "unit": "K"},
        ],
        [
            *({"place": place, "degrees": 1} for place in ("a", "😀", "Kraków!")),
            *({"place": "ab", "degrees": degrees} for degrees in (-273.15, 10000.01, 1e22)),
            *(
                {"place": "ab", "degrees": 1, key: value}
                for key, value in [("share", -1e-9), ("step", 7), ("größe", 2)]
            ),
        ],
    ),
    "formats": (
        Formats.model_json_schema(),
        [
            {"when": "2026-02-28T10:00:00Z", "day": "2026-02-28", "id": str(uuid.UUID(int=7)), "either": "2026 or so"},
            {"link": "https://example.com/a?b=c#d", "file": "C:\\Kraków\\a b.txt", "price": "-12.50"},
            {"price": 12.5, "either": "2026-02-28", "when": None},
        ],
        [{"day": "tomorrow"}, {"id": "7"}],
    ),
    "collections": (
        Collections.model_json_schema(),
        [
            {"pair": [1, "é"], "tags": ["a", "b"], "few": [1, 2, 3], "scores": dict.fromkeys(TEXTS, 1.5e-9)},
            {"by_unit": {"K": 1, "°C": 2}, "by_code": {"x-é": 1}, "anything": {"a": [None, {}, [], -0.0, 1e300]}},
        ],
        [
            {"pair": [1]},
            {"pair": [1, "a", 2]},
            {"few": [1]},
            {"few": [1] * 4},
            {"by_unit": {"F": 1}},
            {"scores": {"a": ""}},
        ],
    ),
    "open object": (
        Open.model_json_schema(),
        [{"count": 1}, {"counter": "x", "count": 1, "coun": [], "é": None}],
        [{"count": "x"}, {"counter": 1}],
    ),
    "zod": (
        record(
            {
                "age": {"type": "integer", "exclusiveMinimum": 0, "maximum": SAFE},
                "delta": {"type": "integer", "minimum": -SAFE, "maximum": SAFE},
                "mail": text(format="email", pattern=r"^(?!\.)(?!.*\.\.)[\w.+-]+@([a-z0-9-]+\.)+[a-z]{2,}$"),
                "has": text(allOf=[{"pattern": "^ab"}, {"pattern": r"\d"}]),
                "word": text(pattern=r"^\p{L}+$"),
                "note": {"type": ["string", "null"]},
                "maybe": {"anyOf": [{"not": {}}, {"type": "number"}]},
                "same": {"$ref": "#/properties/age"},
                "table": {"type": "object", "propertyNames": text(maxLength=2), "additionalProperties": text()},
                "tuple": {"type": "array", "items": [text(), {"const": 1.5}], "minItems": 2, "maxItems": 2},
            },
            ["age"],
            additionalProperties=False,
        ),
        [
            {"age": SAFE, "delta": -SAFE, "mail": "a.b+c@example.org", "has": "abé/1\n", "word": "Kraków"},
            {"age": 1, "note": None, "maybe": 2, "same": 3, "table": {"é": "x"}, "tuple": ["a", 1.5]},
        ],
        [
            *({"age": age} for age in (0, SAFE + 1, 1.5)),
            *({"age": 1, "mail": mail} for mail in (".a@example.org", "a..b@example.org")),
            *({"age": 1, key: value} for key, value in [("has", "ab"), ("word", "a1"), ("table", {"abc": ""})]),
        ],
    ),
    "intersection": (
        {"allOf": [record({"a": text()}, "a"), record({"b": {"type": "number"}, "a": text(maxLength=1)})]},
        [{"a": "x", "b": 1}, {"a": ""}],
        [{"b": 1}, {"a": "xy"}],
    ),
    "oneOf beside properties": (
        record(
            {"order": {"enum": ["open", "wait"]}},
            ["order"],
            oneOf=[
                record({"order": {"const": "open"}, "valve": text()}, ["valve"]),
                record({"order": {"const": "wait"}}),
            ],
        ),
        [{"order": "open", "valve": "a"}, {"order": "wait"}],
        [{"order": "open"}],
    ),
    "counted keys": (
        record({name: {"type": "null"} for name in "abcd"}, "a", minProperties=2, maxProperties=3),
        [dict.fromkeys("ab"), dict.fromkeys("dca")],
        [dict.fromkeys("a"), dict.fromkeys("abcd"), dict.fromkeys("bcd")],
    ),
    "counted map": (
        {"type": "object", "additionalProperties": {"type": "null"}, "minProperties": 1, "maxProperties": 2},
        [dict.fromkeys("a"), dict.fromkeys("ab")],
        [{}, dict.fromkeys("abc")],
    ),
    "constants": (
        {"enum": [{"a": [1, "é"], "b": None}, [], {}, "x", 1e-07, -3]},
        [{"a": [1, "é"], "b": None}, [], {}, "x", 1e-07, -3],
        [{"a": [1], "b": None}, [1], "y", 3],
    ),
    "impossible parts": (
        record({"never": False, "loop": {"$ref": "#/$defs/loop"}, "none": {"type": "array", "items": False}})
        | {"$defs": {"loop": record({"next": {"$ref": "#/$defs/loop"}}, ["next"])}},
        [{}, {"none": []}],
        [{"never": 1}, {"none": [1]}],
    ),
    "many optional keys": (record(WIDE, ["key89"]), [dict.fromkeys(WIDE, True), {"key89": True}], [{"key0": True}]),
}
