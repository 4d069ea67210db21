"""What is wrong with a regex, in plain words."""

import re

from oddsmith.base.checks import shown
from oddsmith.errors import InvalidRequestError

_PARSE_ERROR = re.compile(
    r"regex parse error:\n(?:    (?P<pattern>.*)\n    (?P<indent> *)\^[ ^]*\n|(?s:.*?)\n)error: (?P<cause>.*)"
)
_ASSERTION = re.compile(r"lookarounds not supported yet; (?P<kind>\w+)")


def check_ending(pattern: str, param: str) -> None:
    """llguidance would drop a last backslash that escapes nothing."""
    backslashes = len(pattern) - len(pattern.rstrip("\\"))
    if backslashes % 2:
        message = f"The pattern {shown(pattern)} ends in a backslash that escapes nothing. Double it, or remove it."
        raise InvalidRequestError(message, param)


def plain_cause(message: str) -> str:
    """llguidance quotes a faulty regex three times, with carets that need their lines. Other messages stay."""
    if assertion := _ASSERTION.search(message):
        if assertion["kind"].startswith("Word"):
            return "word boundaries, such as \\b, are not supported."
        return "^ and $ can stand only at the ends of a pattern."
    if not (error := _PARSE_ERROR.search(message)):
        return message
    rest = error["pattern"] and error["pattern"][len(error["indent"]) :]
    return f"{error['cause']}, at {shown(rest)}." if rest else f"{error['cause']}."
