"""Writes a user's text so that LaTeX compiles it without any package."""

import logging
import re
import unicodedata

log = logging.getLogger(__name__)

_GREEK = "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi o pi rho varsigma sigma tau upsilon"
_GREEK_CAPITALS = "A B Gamma Delta E Z H Theta I K Lambda M N Xi O Pi P - Sigma T Upsilon Phi X Psi Omega"
_MATH_COMMANDS = {
    **dict(zip(map(chr, range(0x3B1, 0x3CA)), f"{_GREEK} phi chi psi omega".split(), strict=True)),
    **dict(zip(map(chr, range(0x391, 0x3AA)), _GREEK_CAPITALS.split(), strict=True)),
    **{"≥": "geq", "≤": "leq", "≠": "neq", "≈": "approx", "≡": "equiv", "≪": "ll", "≫": "gg", "∝": "propto"},
    **{"→": "to", "←": "leftarrow", "↔": "leftrightarrow", "↑": "uparrow", "↓": "downarrow", "⇒": "Rightarrow"},
    **{"∞": "infty", "∈": "in", "∑": "sum", "∏": "prod", "√": "surd", "∂": "partial", "∇": "nabla", "∅": "emptyset"},
    **{"⊕": "oplus", "⊗": "otimes", "∩": "cap", "∘": "circ", "⋅": "cdot", "★": "star", "∆": "Delta", "ϵ": "epsilon"},
    **{"\N{MINUS SIGN}": "-", "\N{TILDE OPERATOR}": "sim", "\N{UNION}": "cup", "\N{SCRIPT SMALL L}": "ell"},
}
_ESCAPES = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
    **{character: f"\\{character}" for character in "&%$#_{}"},
    # A name of one character is no command: the capital alpha is a Latin A.
    **{symbol: f"$\\{name}$" if len(name) > 1 else f"${name}$" for symbol, name in _MATH_COMMANDS.items()},
    **{digit: f"$^{number}$" for number, digit in enumerate("⁰¹²³⁴⁵⁶⁷⁸⁹")},
    **{digit: f"$_{number}$" for number, digit in enumerate("₀₁₂₃₄₅₆₇₈₉")},
}
# What pdfLaTeX's default fonts have: most Latin letters with accents, and common punctuation.
_IN_DEFAULT_FONTS = re.compile("(?![«»ÐÞðþĄąĐđĘęĦħĮįĸĿŀŉŊŋŦŧŲų])[ -~¡-žȘ-ț\u2010-\u2016\u2018\u2019“”†‡•…€™]")


def latex_text(text: str) -> str:
    r"""Escape one line of text. Greek letters and mathematical signs become commands.

    >>> print(latex_text("λ ≥ 5% é"))
    $\lambda$ $\geq$ 5\% é
    """
    text = unicodedata.normalize("NFC", text)
    lacking = {character for character in text if character not in _ESCAPES and not _IN_DEFAULT_FONTS.match(character)}
    if lacking:
        log.warning("Only XeLaTeX and LuaLaTeX can show all of %r. pdfLaTeX will show stand-ins.", text)
    return "".join(
        _with_stand_in(character) if character in lacking else _ESCAPES.get(character, character) for character in text
    )


def _with_stand_in(character: str) -> str:
    """The character where the engine knows Unicode. Elsewhere its letter without accents, or else its code point."""
    base = unicodedata.normalize("NFKD", character)[0]
    stand_in = base if base.isascii() and base.isalnum() else f"(U+{ord(character):04X})"
    return rf"\ifdefined\Umathchar {character}\else {stand_in}\fi{{}}"
