"""Terminals for JSON numbers within bounds, in plain and scientific notation."""

from decimal import Decimal
from typing import NamedTuple

from drafttree.text.schema.lark import NOTHING, either

WHOLE = "/0|[1-9][0-9]*/"
ANY_INTEGER = "/-?(0|[1-9][0-9]*)/"
ANY_NUMBER = r"/-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?/"

_PLAIN = r"/(0|[1-9][0-9]*)(\.[0-9]+)?/"
_MANTISSA = r"/[1-9](\.[0-9]+)?/"
_EXPONENT = "/[eE][+-]?[0-2]?[0-9]{1,2}/"  # A larger one would round to zero or infinity, which a bound may exclude.


class Bound(NamedTuple):
    value: Decimal
    exclusive: bool

    def negated(self) -> "Bound":
        return Bound(self.value.copy_negate(), self.exclusive)

    def flipped(self) -> "Bound":
        """The same limit, seen from its other side."""
        return Bound(self.value, not self.exclusive)


def _larger_digits(digits: str, fixed_length: bool) -> list[str]:
    """Regexes for the runs of digits that first differ from `digits` by a larger one: 15 gives [2-9]. and 1[6-9]."""
    regexes = []
    for at, digit in enumerate(digits):
        if digit != "9":
            rest = f"{{{len(digits) - at - 1}}}" if fixed_length else "*"
            regexes.append(f"{digits[:at]}[{int(digit) + 1}-9][0-9]{rest}")
    return regexes


def _plain_above(bound: Bound) -> str:
    """Unsigned numbers without an exponent, from the bound up."""
    whole, _, fraction = f"{bound.value.copy_abs():f}".partition(".")
    fraction = fraction.rstrip("0")
    larger_wholes = [f"[1-9][0-9]{{{len(whole)},}}", *_larger_digits(whole, fixed_length=True)]
    larger_fractions = [f"{fraction}0*[1-9][0-9]*", *_larger_digits(fraction, fixed_length=False)]
    options = [rf"({'|'.join(larger_wholes)})(\.[0-9]+)?", rf"{whole}\.({'|'.join(larger_fractions)})"]
    if not bound.exclusive:
        options.append(rf"{whole}\.{fraction}0*" if fraction else rf"{whole}(\.0+)?")
    return f"/{'|'.join(options)}/"


def _exponent_above(exponent: int) -> str:
    if exponent >= 0:
        return rf"/[eE]\+?0*/ {_plain_above(Bound(Decimal(exponent), exclusive=True))}"
    smaller = f"{WHOLE} & ~{_plain_above(Bound(Decimal(-exponent), exclusive=False))}"
    return either([r"/[eE]\+?[0-9]+/", f"/[eE]-0*/ ({smaller})"])


def _above(bound: Bound) -> str:
    """Unsigned numbers in either notation, from a bound up. The bound is not negative."""
    if not bound.value:
        return either([_plain_above(bound), f"{_MANTISSA} {_EXPONENT}"])
    exponent = bound.value.adjusted()
    digits = bound.value.as_tuple().digits
    mantissa = _plain_above(Bound(Decimal((0, digits, 1 - len(digits))), bound.exclusive))
    sign = "-" if exponent < 0 else r"\+?" if exponent else "[+-]?"
    same_exponent = f"({_MANTISSA} & {mantissa}) /[eE]{sign}0*{abs(exponent)}/"
    return either([_plain_above(bound), same_exponent, f"{_MANTISSA} {_exponent_above(exponent)}"])


def _unsigned(low: Bound | None, high: Bound | None, integer: bool) -> str:
    if high and high.value < 0:
        return NOTHING
    above = _plain_above if integer else _above
    terms = [WHOLE if integer else either([_PLAIN, f"{_MANTISSA} {_EXPONENT}"])]
    if low and low.value >= 0:
        terms.append(above(low))
    if high:
        terms.append(f"~{above(high.flipped())}")
    return f"({' & '.join(terms)})"


def number_terminal(low: Bound | None, high: Bound | None, integer: bool) -> str:
    if not low and not high:
        return ANY_INTEGER if integer else ANY_NUMBER
    positive = _unsigned(low, high, integer)
    if low and low.value >= 0:
        return positive
    negative = _unsigned(high and high.negated(), low and low.negated(), integer)
    return f'{positive} | "-" {negative}'
