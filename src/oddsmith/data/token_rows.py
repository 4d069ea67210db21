"""Rows that are tokenized already, as trainers keep them: with padding, and with masks that choose tokens."""

from typing import NamedTuple

from oddsmith.base import checks as check
from oddsmith.data.row_params import nested_cell
from oddsmith.data.schema import Row
from oddsmith.errors import InvalidRequestError

ID_COLUMNS = ("tokenized_prompt", "input_ids")
MASK_COLUMNS = ("attention_mask", "completion_mask", "assistant_masks", "labels")
_IGNORED_LABEL = -100


class ChosenTokens(NamedTuple):
    token_ids: list[int]
    positions: list[int]


def _filled_column(row: Row) -> str | None:
    return next((name for name in ID_COLUMNS if nested_cell(row, name) is not None), None)


def has_ids(row: Row) -> bool:
    return _filled_column(row) is not None


def _mask(row: Row, name: str, length: int) -> list[bool]:
    if (cell := nested_cell(row, name)) is None:
        return [True] * length
    if not isinstance(cell, list) or len(cell) != length or any(value not in (0, 1) for value in cell):
        check.refuse(name, cell, f"a 0 or a 1 for each of the {length} tokens")
    return list(map(bool, cell))


def _labelled(row: Row, ids: list[int]) -> list[bool]:
    labels = row.get("labels")
    if isinstance(labels, int | float | None) or (isinstance(labels, str) and not labels.startswith("[")):
        return [True] * len(ids)  # A class of the whole row, which says nothing of its tokens.
    labels = check.items("labels", nested_cell(row, "labels"))
    if len(labels) != len(ids) or any(
        label not in (own, _IGNORED_LABEL) for label, own in zip(labels, ids, strict=True)
    ):
        check.refuse("labels", labels, f"the row's own token ids, with {_IGNORED_LABEL} for those to leave out")
    return [label != _IGNORED_LABEL for label in labels]


def _ids_and_attended(row: Row) -> tuple[list[int], list[int]]:
    """The ids, and the indexes of those that are not padding."""
    name = _filled_column(row) or ID_COLUMNS[-1]
    ids = check.token_ids(name, nested_cell(row, name))
    is_attended = _mask(row, "attention_mask", len(ids)) if name == "input_ids" else [True] * len(ids)
    attended = [at for at in range(len(ids)) if is_attended[at]]
    if attended and attended[-1] - attended[0] >= len(attended):
        raise InvalidRequestError("attention_mask may have zeros only at its ends.", "attention_mask")
    return ids, attended


def unpadded_ids(row: Row) -> list[int]:
    ids, attended = _ids_and_attended(row)
    return [ids[at] for at in attended]


def chosen_tokens(row: Row) -> ChosenTokens:
    """Without padding. The first token has nothing to follow, so it is never chosen."""
    ids, attended = _ids_and_attended(row)
    masks = [_mask(row, "completion_mask", len(ids)), _mask(row, "assistant_masks", len(ids)), _labelled(row, ids)]
    positions = [position for position, at in enumerate(attended) if position and all(mask[at] for mask in masks)]
    check.require(positions, "prompt", "The row has no token to score: none after the first is left by its masks.")
    return ChosenTokens([ids[at] for at in attended], positions)
