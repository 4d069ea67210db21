"""How the cells of a file's row become a request."""

from dataclasses import dataclass, field

from oddsmith.data.config import Task
from oddsmith.data.readers import as_python
from oddsmith.data.schema import Row
from oddsmith.data.scored_columns import CONTEXTS, CONTINUATIONS, OF_EARLIER_JOBS, POSSIBLE_REPLIES
from oddsmith.data.template import filled, template_columns
from oddsmith.data.token_rows import ID_COLUMNS, MASK_COLUMNS

# The columns that can hold a row's text. The first is the task's own, and `text` or `prompt` may stand in for it.
_TEXT_COLUMNS: dict[Task, list[str]] = {
    "generate": ["prompt", "text", "messages", *ID_COLUMNS],
    "score": ["text", "prompt", "messages", *CONTINUATIONS, *ID_COLUMNS],
    "classify": ["context", "prompt", "text", "messages", *ID_COLUMNS],
    "surprisal": ["text", "prompt", "regions"],
    "embed": ["prompt", "text", "messages", *ID_COLUMNS],
}
_CHAT_COLUMNS = ["tools", "tool_choice", "parallel_tool_calls", "reasoning_effort"]
_OTHER_COLUMNS = ["context", "labels", "sampling_params", "pooling_params", "tokenization_kwargs", *_CHAT_COLUMNS]
_SETTINGS = ["sampling_params", "task_kwargs", "model"]


@dataclass
class Recipe:
    task: Task
    sampling: Row
    column: str | None = None
    chat: bool = False
    system: str | None = None
    labels: list[str] | Row | None = None
    template: str | None = None
    task_kwargs: Row | None = None
    generation_defaults: Row = field(default_factory=dict)
    """What a generation config sets, and no flag does."""

    def flags(self) -> Row:
        """With the task, the keywords of a recipe that reads rows as this one does."""
        return {name: getattr(self, name) for name in ("column", "chat", "system", "labels", "template", "task_kwargs")}

    def named_columns(self) -> list[str]:
        """Those that flags name. A file must have them all."""
        columns = [] if self.template is None else template_columns(self.template)
        return [*columns, self.column] if self.column else columns

    def columns(self) -> list[str]:
        """A file must have one of these."""
        return self.named_columns() or _TEXT_COLUMNS[self.task]

    def header_columns(self) -> list[str]:
        """Those that are looked for in any case, and by which a header is known."""
        return self.named_columns() or [*_TEXT_COLUMNS[self.task], *_OTHER_COLUMNS]

    def request(self, cells: Row) -> Row:
        row = self._to_score(cells) if self.task == "score" else self._to_continue(cells)
        if self.task_kwargs:
            row["flag_kwargs"] = self.task_kwargs
        return row

    def _filled(self, template: str, cells: Row) -> str:
        return filled(template, _cells(cells, template_columns(template)))

    def _to_continue(self, cells: Row) -> Row:
        row = _cells(cells, [*_OTHER_COLUMNS, *_SETTINGS, "attention_mask"])
        if self.task == "surprisal":
            row.pop("sampling_params", None)  # They can only be an earlier job's.
        own = _TEXT_COLUMNS[self.task][0]
        if self.template is not None:
            row[own] = self._filled(self.template, cells)
        elif self.column in (*ID_COLUMNS, "regions") and self.column in _TEXT_COLUMNS[self.task]:
            row |= {own: None, **_cells(cells, self.columns())}
        else:
            row |= _cells(cells, self.columns())
            sources = [self.column] if self.column else [own, "prompt", "text"]
            row[own] = next((row[name] for name in sources if name in row), None)
        if self.chat and row[own] is not None and not row.get("messages"):
            opening = [] if self.system is None else [{"role": "system", "content": self.system}]
            row["messages"] = [*opening, {"role": "user", "content": row[own]}]
        if self.labels and row.get("labels") in (None, ""):
            row["labels"] = self.labels
        return row

    def _to_score(self, cells: Row) -> Row:
        if self.template is not None:
            return _cells(cells, _SETTINGS) | self._behind_template(self.template, cells)
        if self.column in ID_COLUMNS:
            return _cells(cells, [*self.columns(), *MASK_COLUMNS, *_SETTINGS])
        if self.column:
            return _cells(cells, _SETTINGS) | {"text": as_python(cells.get(self.column))}
        texts = [*CONTEXTS, *CONTINUATIONS, *POSSIBLE_REPLIES]
        return _cells(cells, [*texts, *OF_EARLIER_JOBS, *ID_COLUMNS, *MASK_COLUMNS, *_SETTINGS])

    def _behind_template(self, template: str, cells: Row) -> Row:
        """The template is the context of any continuation that it does not hold itself, and is otherwise the text."""
        text = self._filled(template, cells)
        if self.column:
            return {"prompt": text, "completion": as_python(cells.get(self.column))}
        used = {*template_columns(template), "generated_tokens"}  # Those tokens follow a prompt of their own.
        continuations = _cells(cells, [name for name in CONTINUATIONS if name not in used])
        return {"prompt": text, **continuations} if continuations else {"text": text}


def _cells(cells: Row, names: list[str]) -> Row:
    return {name: as_python(cells[name]) for name in names if name in cells}
