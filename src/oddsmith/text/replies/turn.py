"""The assistant's turn, as a prompt leaves it."""

from collections import deque
from typing import NamedTuple

from oddsmith.text.replies.formats import ReplyFormat
from oddsmith.text.replies.syntax import Stage
from oddsmith.text.replies.tool_use import ToolUse


class Turn(NamedTuple):
    format: ReplyFormat
    tools: ToolUse
    start: str
    """What the prompt has of it already, such as `<think>`, as marked text."""
    stage: Stage
    may_think: bool = True
    """False where thinking is not wanted, and the chat template has no switch for it."""

    @property
    def has_text(self) -> bool:
        opening = self.format.thinking.opening if self.format.thinking else ""
        return self.start.strip() not in ("", opening.strip())

    @property
    def way_to_answer(self) -> str:
        """What takes the prompt to the first token of an answer."""
        thinking = self.format.thinking
        if self.stage is Stage.ANSWERING:
            return ""
        if thinking and self.stage is Stage.THINKING:
            return thinking.closing + (thinking.resumption or "\n\n") + self.format.answer_opening
        return self.format.answer_opening


def turn_after(prompt: str, format: ReplyFormat, tools: ToolUse) -> Turn:
    anchors = deque(format.template.anchor.pattern.finditer(prompt), maxlen=1)
    header, start = (anchors[0][0], prompt[anchors[0].end() :]) if anchors else ("", "")
    thinking = format.thinking
    # A checkpoint's own anchor may take in the markers.
    if thinking and thinking.is_open_after(header + start):
        return Turn(format, tools, start, Stage.THINKING)
    has_begun = start.strip() or (thinking and thinking.closing in header)
    return Turn(format, tools, start, Stage.ANSWERING if has_begun else Stage.FRESH)
