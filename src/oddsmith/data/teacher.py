"""A teacher's top-k logprobs, from a job's Parquet output to the padded arrays that a student trains on."""

import itertools
import logging
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from oddsmith.base import checks as check
from oddsmith.base.arrays import Floats
from oddsmith.data.schema import ERROR, Row
from oddsmith.errors import InvalidRequestError, first_line

_Longs = npt.NDArray[np.int64]
# Not -inf, whose product with its own probability of 0 would be NaN.
_IMPOSSIBLE = np.finfo(np.float32).min
_LAYOUTS = (
    ("prompt_token_ids", "scored_positions", "logprobs"),
    ("prompt_token_ids", "generated_tokens", "logprobs"),
    ("input_ids", "positions", "top_ids", "top_logprobs", "tail_probability"),
)
_OPTIONAL = {ERROR, "completions", "completion_scores"}
_log = logging.getLogger("oddsmith")


class TeacherBatch(NamedTuple):
    """Entry [row, t] is about the token after `input_ids[row, t]`, as a model's logits are, so none needs a shift."""

    input_ids: _Longs
    """[rows, length], padded on the right."""
    attention_mask: _Longs
    loss_mask: npt.NDArray[np.bool_]
    """Where the teacher has given a distribution."""
    top_ids: _Longs
    """[rows, length, k]. Padding is id 0, with the lowest float32 as its logprob."""
    top_logprobs: Floats
    tail_probability: Floats
    """[rows, length]: what the teacher leaves to all other tokens."""


class _Example(NamedTuple):
    input_ids: list[int]
    positions: list[int]
    """Of the tokens that were scored."""
    top_ids: _Longs
    top_logprobs: Floats
    tail_probability: list[float]


def teacher_batches(path: str | os.PathLike[str], batch_size: int, pad_token_id: int = 0) -> Iterator[TeacherBatch]:
    """Streams a Parquet file or a folder of them, from a job that scored or generated with `logprobs`.

    Each of a prompt's samples becomes a row.
    """
    size, pad = check.integer("batch_size", batch_size, 1), check.integer("pad_token_id", pad_token_id, 0)
    examples = _examples(os.path.expanduser(path))
    return (_padded(batch, pad) for batch in iter(lambda: list(itertools.islice(examples, size)), []))


def _examples(path: str) -> Iterator[_Example]:
    failed = 0
    for number, row in enumerate(_rows(path)):
        if row.get(ERROR):
            failed += 1
            continue
        try:
            yield from map(_checked, _examples_in(row))
        except (TypeError, ValueError, KeyError) as error:
            raise InvalidRequestError(f"Row {number} of {path} is of no use: {first_line(error)}", "path") from error
    if failed:
        _log.warning("%d rows of %s had failed in the teacher's job, and were left out.", failed, path)


def _rows(path: str) -> Iterator[Row]:
    import pyarrow.dataset

    try:
        dataset = pyarrow.dataset.dataset(path)
        names = set(dataset.schema.names)
        if not (columns := next((layout for layout in _LAYOUTS if names.issuperset(layout)), None)):
            raise InvalidRequestError(
                f"{path} has no teacher's logprobs. It needs the columns {'; or '.join(map(', '.join, _LAYOUTS))}.",
                "path",
            )
        for batch in dataset.to_batches(columns=[*columns, *names & _OPTIONAL], batch_size=64):
            yield from batch.to_pylist()
    except FileNotFoundError:
        raise InvalidRequestError(f"There is no file or folder {path}.", "path") from None
    except (OSError, pa.ArrowException) as error:
        raise InvalidRequestError(f"Could not read {path} as Parquet: {first_line(error)}", "path") from error


def _examples_in(row: Row) -> Iterator[_Example]:
    if "input_ids" in row:
        yield _with_arrays(*(row[name] for name in _LAYOUTS[2]))
        return
    ids, samples = row["prompt_token_ids"], row.get("completions") or []
    if (positions := row.get("scored_positions")) is None:
        yield _after_prompt(ids, row["generated_tokens"], row["logprobs"])
        for sample in samples[1:]:
            yield _after_prompt(ids, sample["token_ids"], sample["logprobs"])
        return
    yield _from_entries(ids, positions, row["logprobs"])
    if scores := row.get("completion_scores"):  # The samples' own logprobs are the student's.
        for sample, scored in zip(samples[1:], scores[1:], strict=True):
            yield _after_prompt(ids[: positions[0]], sample["token_ids"], scored["logprobs"])


def _after_prompt(prompt: list[int], tokens: list[int], entries: list[Row] | None) -> _Example:
    return _from_entries(prompt + tokens, list(range(len(prompt), len(prompt) + len(tokens))), entries)


def _from_entries(ids: list[int], positions: list[int], entries: list[Row] | None) -> _Example:
    if entries is None:
        raise ValueError("it has no logprobs. Run the teacher's job with logprobs=k.")
    top_ids, top_logprobs = (
        [[one[key] for one in entry["top"]] for entry in entries] for key in ("token_id", "logprob")
    )
    return _with_arrays(ids, positions, top_ids, top_logprobs, [entry["tail_probability"] for entry in entries])


def _with_arrays(ids: list[int], positions: list[int], top_ids: Any, top_logprobs: Any, tails: list[float]) -> _Example:
    shape = (len(positions), len(top_ids[0]) if top_ids else 0)
    arrays = np.array(top_ids, np.int64).reshape(shape), np.array(top_logprobs, np.float32).reshape(shape)
    return _Example(check.token_ids("its tokens", ids), positions, *arrays, tails)


def _checked(example: _Example) -> _Example:
    if None in example.tail_probability or (example.positions and not example.top_ids.size):
        raise ValueError("it has no top-k logprobs. Run the teacher's job with logprobs of 1 or more, and not logits.")
    if not (example.top_logprobs <= 0).all():
        raise ValueError("it has logprobs that are missing or above 0.")
    are_inside = all(0 < position < len(example.input_ids) for position in example.positions)
    if not are_inside or len(example.tail_probability) != len(example.positions):
        raise ValueError("its positions do not fit its tokens.")
    return example


def _padded(examples: list[_Example], pad_token_id: int) -> TeacherBatch:
    shape = len(examples), max(len(example.input_ids) for example in examples)
    most = max(example.top_ids.shape[1] for example in examples)
    batch = TeacherBatch(
        input_ids=np.full(shape, pad_token_id, np.int64),
        attention_mask=np.zeros(shape, np.int64),
        loss_mask=np.zeros(shape, bool),
        top_ids=np.zeros((*shape, most), np.int64),
        top_logprobs=np.full((*shape, most), _IMPOSSIBLE, np.float32),
        tail_probability=np.zeros(shape, np.float32),
    )
    for row, example in enumerate(examples):
        length, k = len(example.input_ids), example.top_ids.shape[1]
        batch.input_ids[row, :length], batch.attention_mask[row, :length] = example.input_ids, 1
        before = np.array(example.positions, np.intp) - 1
        batch.loss_mask[row, before], batch.tail_probability[row, before] = True, example.tail_probability
        batch.top_ids[row, before, :k] = example.top_ids
        batch.top_logprobs[row, before, :k] = np.maximum(example.top_logprobs, _IMPOSSIBLE)
    return batch
