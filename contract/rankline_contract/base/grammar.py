"""Which text is a number, an id or a missing value, for files and requests alike.

Each pattern means the same to `re.fullmatch` and to Polars. Those for ids and categories decide
what is stored, and `cells.category` hashes by them: see `keys.HASH_VERSION`.
"""

# Past this a float cannot tell neighbouring integers apart.
EXACT_INTEGERS = 2**53
TRUTHS = {"true": 1, "false": 0}

NEVER_A_VALUE = r"^(\\N|<NA>|NULL|NaN|NaT|\(not set\)|#(N/A|REF!|VALUE!|DIV/0!|NAME\?|NUM!|NULL!))$"
PERHAPS_A_VALUE = r"^(?i:na|n/a|nan|null|none|nil|undefined|-|\?)$"
NO_NUMBER = rf"{NEVER_A_VALUE}|{PERHAPS_A_VALUE}|^(?i:#[a-z/0]+[!?])?$"
# A category is judged without its column, so fewer words count as missing.
MISSING_CATEGORIES = (
    *("NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NaT"),
    *("NULL", "null", "None", "\\N", "(not set)"),
)

_POWER = "([eE][-+]?[0-9]+)?"
DECIMAL = rf"^[-+]?([0-9]+\.?[0-9]*|\.[0-9]+){_POWER}$"
WITH_POINT = rf"^[-+]?(([0-9]+|[1-9][0-9]{{0,2}}(,[0-9]{{3}})+)(\.[0-9]*)?|\.[0-9]+){_POWER}$"
WITH_COMMA = rf"^[-+]?([0-9]+|[1-9][0-9]{{0,2}}(\.[0-9]{{3}})+)(,[0-9]+)?{_POWER}$"
# Unicode's currency signs, which `re` has no name for.
_CURRENCY = (
    r"$\xa2-\xa5\u058f\u060b\u07fe\u07ff\u09f2\u09f3\u09fb\u0af1\u0bf9\u0e3f\u17db\u20a0-\u20cf\ua838"
    r"\U00011fdd-\U00011fe0\U0001e2ff\U0001ecb0"
)
# These replacements, in order, take a number in NFKC from how people write it to the forms above.
TIDYING = (
    ("\u2212", "-"),
    (rf"^([-+(]?)[{_CURRENCY}]\s*", r"\1"),
    (rf"\s*[{_CURRENCY}%]([-)]?)$", r"\1"),
    (r"^\((.+)\)$|^(.+)-$", r"-\1\2"),
    (r"[\s'\u2019]([0-9]{3})\b", r"\1"),
)

# What spreadsheets and DataFrames make of an id.
AS_FORMULA = r'^="(?s:(.*))"$'
WHOLE_WITH_POINT = r"^(-?(?:0|[1-9][0-9]*))[.,]00?$"
CODE_WITH_POINT = r"^([0-9]+)\.0$"
WITH_EXPONENT = r"^-?[0-9](?:[.,][0-9]*)?[eE]([-+])[0-9]{1,3}$"
IN_THOUSANDS = r"^[0-9]{1,3}([,.\s][0-9]{3})+$"
# Digits that a float would not keep, and so are a name.
LONG_DIGITS = "^-?[0-9]{16,}$"
CODE = f"^0[0-9]+$|{LONG_DIGITS}"

# One of the values in `["a", 'b', c]`. It is searched for, and so has no anchors.
LIST_MEMBER = r""""((?:\\.|[^"\\])*)"|'((?:\\.|[^'\\])*)'|([^\s,"'][^,]*)"""


def plain_number(value: float) -> float:
    """A whole number without its `.0`."""
    return int(value) if abs(value) < EXACT_INTEGERS and value == int(value) else value
