"""Writes a grammar in llguidance's dialect of Lark."""

import json
from collections.abc import Sequence

from oddsmith.base.json_data import JsonObject
from oddsmith.decoding.schemas import schema_source
from oddsmith.sampling_params import StructuredOutputsParams
from oddsmith.text.control_tokens import ControlTokens

ANY_TEXT = "/(?s:.*)/"


class LarkWriter:
    """Collects rules. A marker's control tokens are written as their ids, so a spelling of one does not count."""

    def __init__(self, controls: ControlTokens) -> None:
        self.controls = controls
        self._names: dict[tuple[str, str], str] = {}

    def rule(self, body: str, attributes: str = "") -> str:
        """Gives its name."""
        return self._names.setdefault((attributes, body.strip() or '""'), f"r{len(self._names)}")

    def either(self, bodies: Sequence[str]) -> str:
        return self.rule(" | ".join(body.strip() or '""' for body in bodies))

    def literal(self, marked: str) -> str:
        return " ".join(map(self._piece, self.controls.split(marked)))

    def _piece(self, piece: str | int) -> str:
        if isinstance(piece, int):
            return f"<[{piece}]>"
        return json.dumps(self.controls.marks.unmarked(piece), ensure_ascii=False)

    def text_through(self, marker: str, text: str = ANY_TEXT) -> str:
        """Any text, and then the first of this marker."""
        first, *rest = map(self._piece, pieces := self.controls.split(marker))
        if isinstance(pieces[0], int):
            return " ".join([text, first, *rest])
        return " ".join([self.rule(f"{text} {first}", "[lazy]"), *rest])

    def at_once(self, marker: str) -> str:
        """A marker that wins over any free text that begins like it."""
        return self.text_through(marker, text="")

    def arguments(self, schema: JsonObject) -> str:
        """JSON that has no member beyond those listed: a function cannot use an argument that it does not have."""
        return self.rule(f"%json {schema_source(StructuredOutputsParams(schema, disable_additional_properties=True))}")

    def source(self, start: str) -> str:
        rules = (f"{name}{attributes}: {body}" for (attributes, body), name in self._names.items())
        return "\n".join([f"start: {start}", *rules])
