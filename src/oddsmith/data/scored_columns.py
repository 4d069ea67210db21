"""Which of a row's columns are scored, and which are their context. A row that could mean two things is refused."""

from typing import NamedTuple

from oddsmith.data.schema import Row
from oddsmith.data.token_rows import ID_COLUMNS, has_ids
from oddsmith.errors import InvalidRequestError

CONTEXTS = ("messages", "context", "text", "prompt")
CONTINUATIONS = ("continuation", "completion", "generated_tokens", "generated_text")
# Any of these may be the text that was meant, or a reference answer that only rides along.
POSSIBLE_REPLIES = ("response", "reply", "answer", "output", "target", "chosen", "rejected")
OF_EARLIER_JOBS = ("prompt_token_ids", "scored_positions", "completions")
IDS = "token ids"
"""Stands for whichever column has them."""


class ScoredColumns(NamedTuple):
    scored: str
    context: str | None = None


def scored_columns(row: Row) -> ScoredColumns:
    contexts, continuations = _filled(row, CONTEXTS), _filled(row, CONTINUATIONS)
    if "generated_tokens" in continuations and "generated_text" in continuations:
        continuations.remove("generated_text")
    if not continuations and not {"messages", "text"} & {*contexts}:
        continuations = [name for name in CONTINUATIONS if row.get(name) == ""]
    if not contexts and "generated_tokens" not in continuations and has_ids(row):
        return ScoredColumns(_only(continuations, "be scored"), IDS) if continuations else ScoredColumns(IDS)
    if not continuations:
        return ScoredColumns(_whole_text(row, contexts))

    scored = _only(continuations, "be scored")
    if scored == "generated_tokens":
        return ScoredColumns(scored, "prompt_token_ids")
    if scored == "continuation" and contexts[:1] == ["context"]:  # The two names are a pair.
        return ScoredColumns(scored, "context")
    return ScoredColumns(scored, _only(contexts, f"be the context of {scored}") if contexts else None)


def _whole_text(row: Row, filled: list[str]) -> str:
    if "messages" in filled:
        return "messages"
    if filled in ([], ["context"]):
        raise InvalidRequestError("The row needs text, a prompt and a completion, messages or input_ids.", "prompt")
    if filled == ["prompt"]:
        filled += [name for name in (*CONTINUATIONS, *POSSIBLE_REPLIES) if name in row]
    return _only(filled, "be scored")


def _filled(row: Row, names: tuple[str, ...]) -> list[str]:
    return [name for name in names if not isinstance(row.get(name), str | None) or row.get(name)]


def _only(names: list[str], role: str) -> str:
    if len(names) > 1:
        raise InvalidRequestError(
            f"Any of the columns {', '.join(names)} could {role}. Keep one text, or one prompt and one completion, "
            "and rename the others. In a file job, --column scores one column alone.",
            "prompt",
        )
    return names[0]


def without_rivals(given: Row, prepared: Row) -> Row:
    """Leaves out the input's columns that would compete with those that `preprocess` made."""
    made = {name for name, value in prepared.items() if name not in given or value is not given[name]}
    rivals = set[str]()
    if made & {*CONTEXTS, *ID_COLUMNS}:
        rivals |= {*CONTEXTS, *POSSIBLE_REPLIES}
    if made & {*CONTINUATIONS, "text", "messages", "input_ids"}:
        rivals |= {*CONTINUATIONS}
    return {name: value for name, value in prepared.items() if name in made or name not in rivals}
