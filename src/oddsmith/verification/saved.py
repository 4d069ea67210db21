"""Reads saved responses, and finds the request that each one answers."""

import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from oddsmith.base import checks as check
from oddsmith.base.files import read_text
from oddsmith.base.json_data import JsonObject
from oddsmith.data.readers import Reader, Record
from oddsmith.errors import InvalidRequestError, first_line


class Exchange(NamedTuple):
    record: Record
    asked: Record | None
    """Its line in the file of requests."""

    def response(self) -> JsonObject | None:
        """None if it is an error."""
        if self.record.fault:
            raise self.record.fault
        cells = self.record.cells
        if cells.get("error") and not cells.get("response") and "choices" not in cells:
            return None
        body = check.mapping("response", cells.get("response", cells))
        if "status_code" in body:  # A line of OpenAI's batch format.
            body = check.mapping("response.body", body.get("body") or {"error": True})
        return None if body.get("error") and "choices" not in body else body

    def request(self) -> JsonObject:
        if self.asked and self.asked.fault:
            raise InvalidRequestError(f"{self.asked.place} of the requests: {self.asked.fault}")
        cells = self.asked.cells if self.asked else self.record.cells.get("request")
        check.require(cells is not None, "request", "No request was found for it.")
        body = check.mapping("request", cells)
        body = check.mapping("body", body.get("body", body))
        return body | check.mapping("extra_body", body.get("extra_body") or {})  # As the `openai` client takes it.


def _records(path: Path) -> Iterator[Record]:
    """A .json file is one object, or a list of them."""
    if path.suffix.lower() != ".json":
        return iter(Reader(path, "jsonl", []))
    text = read_text(path)
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        message = f"{path} is not JSON: {first_line(error)}. If it has an object on each line, end its name in .jsonl."
        raise InvalidRequestError(message) from None
    items = enumerate(document if isinstance(document, list) else [document], 1)
    return (Record(f"Item {number}", check.mapping(f"Item {number} of {path}", item)) for number, item in items)


def read_exchanges(path: Path, requests: Path | None) -> Iterator[Exchange]:
    """What is wrong with the files as a whole is raised at once, before a model has to load."""
    first = next((record.cells for record in _records(path) if not record.fault), {})
    if not first.keys() & {"response", "choices", "error"}:
        raise InvalidRequestError(f"{path} has neither a batch job's rows nor OpenAI responses. See docs/verify.md.")
    if requests is None:
        message = f"{path} has responses without their requests. Name a file of those with --requests."
        check.require("request" in first, "requests", message)
        return (Exchange(record, None) for record in _records(path))
    asked = list(_records(requests))
    if "custom_id" in first:
        return _by_custom_id(path, asked)
    count = sum(1 for _ in _records(path))
    message = f"{path} has {count} responses, and {requests} has {len(asked)} requests. They are paired in order."
    check.require(count == len(asked), "requests", message)
    return itertools.starmap(Exchange, zip(_records(path), asked, strict=True))


def _by_custom_id(path: Path, asked: list[Record]) -> Iterator[Exchange]:
    """OpenAI answers in any order. Requests that share an id are taken in theirs."""
    by_id: dict[str, list[Record]] = {}
    for record in reversed(asked):
        by_id.setdefault(str(record.cells.get("custom_id")), []).append(record)
    for record in _records(path):
        waiting = by_id.get(str(record.cells.get("custom_id")))
        yield Exchange(record, waiting.pop() if waiting else None)
