"""Rules for an object's members in any order.

Listing the orders would take a rule for each subset of the keys. Instead, two of llguidance's parametric rules hand
each other a state of 64 bits, with a flag for each key that has been written, and three counters:

- `turn`: required keys that get no flag keep their order among themselves. (Optional keys that get none may repeat.)
- `tally` counts the members that are not required, for `minProperties` and `maxProperties`.
- `strays` counts keys that the schema does not name. A model that does not think of a required key would go on for
  ever, so after `MOST_STRAYS` of them the required keys must come.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise

from drafttree.text.schema.lark import Lark
from drafttree.text.schema.syntax import Punctuation

STATE_BITS = 64
MOST_STRAYS = 15


def _join(operator: str, conditions: Sequence[str]) -> str:
    first, *rest = conditions
    return f"{operator}({first}, {_join(operator, rest)})" if rest else first


def _only_if(option: str, conditions: Sequence[str]) -> str:
    return f"{option} %if {_join('and', conditions)}" if conditions else option


def any_order(
    lark: Lark,
    punctuation: Punctuation,
    required: list[str],
    optional: list[str],
    other: str | None,
    least: int,
    most: int | None,
) -> str:
    """A rule for the members and the closing brace. From `least` to `most` of the members are not required ones."""
    if most == 0:
        optional, other = [], None
    tally_bits = max(least, most or 0).bit_length()
    stray_bits = MOST_STRAYS.bit_length() if required and other else 0
    turn_bits = len(required).bit_length() if len(required) > STATE_BITS - tally_bits - stray_bits else 0
    flags = STATE_BITS - turn_bits - tally_bits - stray_bits
    edges = accumulate((flags, turn_bits, tally_bits, stray_bits))
    turn, tally, strays = (f"[{start}:{end}]" for start, end in pairwise(edges))

    complete = [f"is_ones([0:{min(len(required), flags)}])"] if required else []
    if turn_bits:
        complete.append(f"eq({turn}, {len(required) - flags})")
    room = [f"lt({tally}, {most})"] if most else []

    member, after = lark.new_name(), lark.new_name()
    after_optional = after
    if tally_bits:
        after_optional = lark.new_name()
        # Without a condition, llguidance inlines this rule and loses the count.
        lark.lines.append(f"{after_optional}::_ : {after}::incr({tally}) %if ge({tally}, 0)")

    options = []
    for index, text in enumerate(required):
        if index < flags:
            options.append(f"{text} {after}::set_bit({index}) %if bit_clear({index})")
        else:
            options.append(f"{text} {after}::incr({turn}) %if eq({turn}, {index - flags})")
    for index, text in enumerate(optional, len(required)):
        if index < flags:
            options.append(_only_if(f"{text} {after_optional}::set_bit({index})", [f"bit_clear({index})", *room]))
        else:
            options.append(_only_if(f"{text} {after_optional}::_", room))
    if stray_bits:
        may_stray = _join("or", [_join("and", complete), f"lt({strays}, {MOST_STRAYS})"])
        options.append(_only_if(f"{other} {after_optional}::incr({strays})", [may_stray, *room]))
    elif other:
        options.append(_only_if(f"{other} {after_optional}::_", room))
    lark.lines.append(f"{member}::_ : {' | '.join(options)}")

    # A comma is allowed only while some member can follow it.
    named = len(required) + len(optional)
    reasons = [f"not({_join('and', complete)})"] if complete else []
    if other or (optional and named > flags):
        reasons = [*reasons, *room] if room else []
    elif optional:
        reasons.append(_join("and", [f"not(is_ones([{len(required)}:{named}]))", *room]))
    comma = _only_if(f"{punctuation.comma} {member}::_", reasons and [_join("or", reasons)])
    close = _only_if(punctuation.close, [*complete, f"ge({tally}, {least})"] if least else complete)
    lark.lines.append(f"{after}::_ : {comma} | {close}")
    return f"{member}::0"
