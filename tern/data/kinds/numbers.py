"""Reads a number as people write it, such as 1,299.00, 9,50 € or 15%, once its decimal mark is known."""

import math
import re
import unicodedata
from functools import lru_cache
from typing import NamedTuple

from tern.data.field_values import LARGEST_EXACT_INTEGER

DECIMAL_POINT = "decimal-point"
DECIMAL_COMMA = "decimal-comma"
NUMBER_CONVENTIONS = (DECIMAL_POINT, DECIMAL_COMMA)
EITHER_DECIMAL_MARK = "either-mark"  # an index's convention: in doubt, a point or a comma is the decimal mark

_LONGEST_NUMBER = 60  # in characters

# Full-width forms, narrow and no-break spaces, typographic minus signs and apostrophes, and marks of direction.
_TO_ASCII = str.maketrans(
    {chr(code): chr(code - 0xFEE0) for code in range(0xFF01, 0xFF5F)}
    | dict.fromkeys("\xa0\u2007\u2009\u202f\u3000", " ")
    | dict.fromkeys("\u2212\u2013\u2014", "-")
    | dict.fromkeys("\u2019\u02bc", "'")
    | dict.fromkeys("\u200e\u200f", "")
    | {"\uffe5": "¥"}
)
_PLAIN_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,14})(\.[0-9]{1,20})?")
_AMOUNT = re.compile(
    r"""
    (?P<sign>[-+]?)
    (?P<before>(?:[^\d.,+-]|(?<=[^\W\d])\.)*)  # a currency, which may end in a full stop: Rs.
    (?P<inner_sign>[-+]?)
    (?P<digits>[.,]?[0-9](?:[0-9.,'\ ]*[0-9])?)
    (?P<exponent>[eE][-+]?[0-9]{1,3})?
    (?P<after>[^\d.,+-][^\d]*)?
    """,
    re.VERBOSE,
)
_NO_CENTS = re.compile(r"(?<=\d)([.,])--?")  # 9,- is 9,00
_ACCOUNTING_ZERO = re.compile(r"[$€£] *-|- +[$€£]")
_BRACKETS_BESIDE_CURRENCY = re.compile(r"^([$€£]) *\(([^()]+)\)$")  # $(5.00) is -5
_ACCOUNTING_NEGATIVE = re.compile(r"\((.+)\)|(.+\d)-")

_MAJOR_CURRENCIES = ("USD", "EUR", "GBP", "JPY", "CHF", "CAD", "AUD", "INR")
# Beside one of these, a comma before three digits marks thousands. In euros, 1,859 may be the price of petrol.
_CURRENCIES_WITH_THOUSANDS_COMMA = ("$", "£", "¥", "₹", "₩", "円", "元", "원", "USD", "GBP", "JPY", "INR", "KRW")


class _Marks(NamedTuple):
    decimal: str
    group: str
    locales: tuple[str, ...]  # by whose rules Babel checks the groups; India writes 12,34,567


_MARKS = {DECIMAL_POINT: _Marks(".", ",", ("en", "en_IN")), DECIMAL_COMMA: _Marks(",", ".", ("de",))}


class Amount(NamedTuple):
    number: int | float
    unit: str = ""  # a currency or %, as it is written


def to_ascii(text: str) -> str:
    """The text with plain digits, spaces and signs. NFKC would go too far: it turns 10² into 102."""
    return text if text.isascii() else text.translate(_TO_ASCII)


def parse_amount(text: str, convention: str, *, is_known_number: bool = False) -> Amount | None:
    """None if the text is no number in this convention.

    Codes and telephone numbers, such as 007, 12E3 and +4930, are none, and neither is 12 kg. With `is_known_number`,
    the user has said that they are.

    >>> parse_amount("-1.299,50 €", DECIMAL_COMMA), parse_amount("1.299,50", DECIMAL_POINT)
    (Amount(number=-1299.5, unit='€'), None)
    """
    if plain := _PLAIN_NUMBER.fullmatch(text):  # most numbers need no more
        if not plain[2]:
            return Amount(int(text))
        if convention == DECIMAL_POINT:
            return Amount(float(text))
        if len(plain[2]) != len(".000"):
            return None
    if len(text) > _LONGEST_NUMBER:
        return None
    parts = _AMOUNT.fullmatch(_with_plain_sign_and_cents(to_ascii(text).strip()))
    if not parts or (parts["sign"] and parts["inner_sign"]):
        return None
    if not is_known_number and _is_code(parts):
        return None
    number = _parse_digits(parts["digits"], parts["exponent"] or "", _MARKS[convention])
    if number is None:
        return None
    unit = _unit_of(parts, allows_any=is_known_number)
    if unit is None:
        return None
    if convention == DECIMAL_COMMA and _has_thousands_comma(parts, unit):
        return None
    return Amount(-number if "-" in (parts["sign"], parts["inner_sign"]) else number, unit)


def distinct_units(units: set[str]) -> list[str]:
    """The units that differ in more than spelling: € and EUR are one, and so are $ and CAD.

    >>> distinct_units({"", "€", "EUR", "eur"}), distinct_units({"$", "CAD", "USD"})
    (['EUR'], ['CAD', 'USD'])
    """
    spellings = {unit.upper().replace(" ", "").rstrip("."): unit for unit in sorted(units - {""}, reverse=True)}
    if len(spellings) < 2:
        return list(spellings.values())
    from babel.numbers import get_currency_symbol

    symbols = set()
    for code in spellings:
        symbol = get_currency_symbol(code, "en")  # CA$ for CAD; the code itself if it is unknown
        if symbol != code:
            symbols |= {symbol, symbol[-1], code[:2] + symbol[-1]}
    return sorted(unit for spelling, unit in spellings.items() if spelling not in symbols)


def _with_plain_sign_and_cents(text: str) -> str:
    if _ACCOUNTING_ZERO.fullmatch(text):
        return "0"
    text = _NO_CENTS.sub(r"\g<1>00", text).removesuffix(":-")  # as Sweden writes whole crowns
    text = _BRACKETS_BESIDE_CURRENCY.sub(r"\1-\2", text)
    if negative := _ACCOUNTING_NEGATIVE.fullmatch(text):
        inner = negative[1] or negative[2]
        if not inner.isdecimal():  # (2020) and 18- are not negative
            return f"-{inner}"
    return text


def _has_thousands_comma(parts: re.Match[str], unit: str) -> bool:
    if unit == "$" and not parts["before"]:  # Quebec writes 1,859 $
        return False
    return unit in _CURRENCIES_WITH_THOUSANDS_COMMA and bool(re.search(r",\d{3}$", parts["digits"]))


def _is_code(parts: re.Match[str]) -> bool:
    digits, before = parts["digits"], parts["before"]
    if re.match(r"0[0-9]", digits) or re.fullmatch(r"E[0-9]+", parts["exponent"] or ""):
        return True
    if "." in digits or "," in digits:
        return False
    is_telephone_number = parts["sign"] == "+" and not (before or parts["after"])
    is_article_number = before[-1:].isupper() and before not in _MAJOR_CURRENCIES  # TOP10 is no sum in Tonga's money
    return is_telephone_number or is_article_number


def _parse_digits(digits: str, exponent: str, marks: _Marks) -> int | float | None:
    from babel.numbers import NumberFormatError, parse_decimal

    whole, mark, fraction = digits.partition(marks.decimal)
    group_marks = set(re.findall(r"\D", whole))
    if len(group_marks) > 1 or (mark and not fraction.isdecimal()):
        return None
    grouped = re.sub(r"\D", marks.group, whole or "0")  # spaces and apostrophes group digits in either convention
    for locale in marks.locales:
        try:
            integer = int(parse_decimal(grouped, locale, strict=True))
        except (NumberFormatError, ArithmeticError):
            continue
        if integer > LARGEST_EXACT_INTEGER:
            return None
        number = float(f"{integer}.{fraction or 0}{exponent}") if mark or exponent else integer
        return number if math.isfinite(number) else None
    return None


def _unit_of(parts: re.Match[str], allows_any: bool) -> str | None:
    """The unit beside the digits, "" for none, or None if what stands there is no unit."""
    before, after = parts["before"].strip(), (parts["after"] or "").strip()
    if before and not (is_currency(before) or before == "%"):
        return None
    if after == "R" and not allows_any:  # a suit's size
        return None
    if after and not (is_currency(after) or after == "%" or (allows_any and not after[0].isnumeric())):
        return None
    return after or before  # of $9.50 CAD, the code says more


@lru_cache(maxsize=1024)
def is_currency(unit: str) -> bool:
    if unit in ("R", "元"):  # the rand and the yuan, which price-parser lacks
        return True
    symbol = re.fullmatch(r"(?:[A-Z]{1,3} ?)?(\W)(?:[A-Z]{2})?", unit)  # €, R$, US $, $CA
    if symbol and unicodedata.category(symbol[1]) == "Sc":
        return True
    from price_parser import Price  # slow to import

    spellings = [unit, unit.upper(), unit.lower()] if len(unit) > 2 else [unit]  # usd is USD, but km is no currency
    currencies = [Price.fromstring(f"1 {spelling}").currency or "" for spelling in spellings]
    return any(currency.rstrip(".").upper() == unit.rstrip(".").upper() for currency in currencies if currency)
