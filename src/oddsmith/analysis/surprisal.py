"""The probability of each word, region or token of a text.

Each unit ends at a boundary, and its logprob is that of the text up to this boundary less that up to the last. At a
boundary, a part of the next token is known already: that it begins with a space, or the bytes that it shares with
the unit. So the probability of all tokens that begin so moves from the next unit to this one.
"""

import bisect
import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from oddsmith.analysis import units
from oddsmith.analysis.openings import added_ids, windows_after
from oddsmith.analysis.scoring import outputs_of
from oddsmith.analysis.units import Span
from oddsmith.analysis.windows import Window, checked_stride, last_mass
from oddsmith.base import checks as check
from oddsmith.base import options, portable_math
from oddsmith.base.options import option
from oddsmith.engine.resolve import EngineConfig
from oddsmith.errors import InvalidRequestError
from oddsmith.frontend.frontend import Ask
from oddsmith.frontend.local import LocalEngine
from oddsmith.logprobs import concatenate
from oddsmith.outputs import RequestOutput, Surprisal
from oddsmith.text.prefixes import TokenPrefixes, token_mask
from oddsmith.text.tokenizer import Tokenizer

_NATS_PER_BIT = portable_math.log(2)


@dataclass
class SurprisalOptions(options.Options):
    unit: str = option("word", options.one_of("word", "token"), "What each record is about.")
    boundary_correction: bool = option(True, options.BOOLEAN, "A word's probability includes that it ends there.")
    separator: str = option(" ", options.Kind(str, check.text), "What joins the regions of a text.")
    stride: int | None = option(None, options.COUNT, "How far the window moves along a long text.")

    def __post_init__(self) -> None:
        options.check_values(self)


class _Boundary(NamedTuple):
    position: int
    """Of the first token that is not wholly behind it."""
    before_space: bool = False
    """It includes that some token with a leading space comes next."""
    before_whitespace: bool = False
    """Or else that the token comes which does, such as a line break."""
    inside: Ask | None = None
    """If it lies inside the token: the request for the probability of the token's first part."""


class ScoredUnits(NamedTuple):
    """A text that is ready to be scored. It makes its requests, and reads their outputs."""

    text: str
    token_ids: list[int]
    spans: list[Span]
    boundaries: list[_Boundary]
    """One at the text's start, and one after each span."""
    windows: list[Window]
    spaces: bytes
    """The mask of the tokens with a leading space, if any boundary needs it."""

    def asks(self) -> list[Ask]:
        asks = [window.ask(entropy=True, detokenize=False, mass_mask=self.spaces) for window in self.windows]
        return asks + [boundary.inside for boundary in self.boundaries if boundary.inside]

    def read(self, outputs: Iterator[RequestOutput]) -> list[Surprisal]:
        """Takes an output for each of its asks."""
        scores = concatenate([window.scores(next(outputs)).arrays for window in self.windows])
        assert scores.entropy is not None
        logprobs, entropies = scores.chosen.tolist(), scores.entropy.tolist()
        masses = [] if scores.mass is None else scores.mass.tolist()

        def known_ahead(boundary: _Boundary) -> float:
            if boundary.inside:
                return last_mass(next(outputs))
            if boundary.before_whitespace:
                return portable_math.log_sum_exp([masses[boundary.position], logprobs[boundary.position]])
            return masses[boundary.position] if boundary.before_space else 0.0

        positions = [boundary.position for boundary in self.boundaries]
        ahead, records = list(map(known_ahead, self.boundaries)), []
        for index, (start, end) in enumerate(self.spans):
            own = logprobs[positions[index] : positions[index + 1]]
            logprob = min(0.0, math.fsum([*own, ahead[index + 1], -ahead[index]]))
            entropy = entropies[positions[index]] / _NATS_PER_BIT
            records.append(Surprisal(self.text[start:end], start, end, logprob, abs(logprob) / _NATS_PER_BIT, entropy))
        return records


class _Tokenized(NamedTuple):
    text: str
    ids: list[int]
    spans: list[Span]
    ends: list[int]
    windows: list[Window]


class SurprisalScorer:
    def __init__(self, config: EngineConfig, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._length, self._vocab_size = tokenizer, config.context_length, config.vocab_size
        self._start = tokenizer.start_token_id
        self._prefixes = TokenPrefixes(tokenizer.visible_bytes, config.vocab_size)
        self._mask = functools.lru_cache(maxsize=256)(self._mask_covering)

    def text(self, given: object, settings: SurprisalOptions, start_token: bool = True) -> ScoredUnits:
        """`given` is a text, or a list of its regions. Without `start_token`, it has the tokens of a prompt."""
        text, regions = (given, None) if isinstance(given, str) else units.joined(given, settings.separator)
        ids, offsets = self._tokenizer.encode_with_offsets(check.text("texts", text))
        spans, start = [Span(*pair) for pair in offsets], 0
        check.require(ids, "texts", "texts must each have at least one token.")
        added = added_ids(self._tokenizer, ids[0], start_token)
        windows = list(windows_after(added, ids, self._length, checked_stride(settings.stride, self._length)))
        opens_with_text = not added and ids[0] != self._start
        if not added:  # The text's own first token has no probability.
            start, ids, spans = spans[0].end, ids[1:], spans[1:]
        if settings.unit == "token":
            boundaries = [_Boundary(position) for position in range(len(ids) + 1)]
            return ScoredUnits(text, ids, units.tiled(spans, start, len(text)), boundaries, windows, b"")

        own = units.words(text, 0 if opens_with_text else start) if regions is None else regions
        check.require(own, "texts", f"The text {check.shown(text)} has no words.")
        tokenized = _Tokenized(text, ids, spans, [span.end for span in spans], windows)
        spaces = self._mask(b" ") if settings.boundary_correction else b""
        boundaries = [_Boundary(0)]
        for span in own:
            end = span.start + len(text[span.start : span.end].rstrip())
            boundaries.append(self._boundary(tokenized, end, corrects=bool(spaces)))
            is_empty = boundaries[-1].position == boundaries[-2].position and not boundaries[-1].inside
            if is_empty and not (opens_with_text and span.start < start):
                raise InvalidRequestError(f"{check.shown(text[span.start : span.end])} has no token.", "texts")
        if opens_with_text:  # Nor has a unit that begins in that token.
            unscored = sum(span.start < start for span in own)
            own, boundaries = own[unscored:], boundaries[unscored:]
        if boundaries[-1].position == len(ids) and boundaries[-1].before_space:
            windows = self._with_one_more(windows)
        return ScoredUnits(text, ids, own, boundaries, windows, spaces)

    def _mask_covering(self, start: bytes) -> bytes:
        ids = self._prefixes.covering(start)
        return token_mask(ids, self._vocab_size) if ids else b""

    def _boundary(self, tokens: _Tokenized, end: int, corrects: bool) -> _Boundary:
        position = bisect.bisect_right(tokens.ends, end)
        if position == len(tokens.ids):
            return _Boundary(position, before_space=corrects)
        span, piece = tokens.spans[position], self._tokenizer.token_bytes(tokens.ids[position])
        if span.start >= end:
            if piece.startswith(b" "):
                return _Boundary(position, before_space=corrects)
            return _Boundary(position, before_whitespace=corrects and tokens.text[end].isspace())
        if tokens.text[end : span.end].isspace():  # A token such as ".\n" says by itself that the word ends.
            return _Boundary(position + 1)
        return _Boundary(position, inside=self._first_part(tokens, position, piece, span.end - end))

    def _first_part(self, tokens: _Tokenized, position: int, piece: bytes, characters_left: int) -> Ask:
        starts = [at for at, byte in enumerate(piece) if byte & 0xC0 != 0x80]  # Of UTF-8's characters.
        first_part = piece[: starts[-characters_left]] if characters_left <= len(starts) else b""
        if not first_part or not self._tokenizer.visible_bytes(tokens.ids[position]):
            shown = check.shown(piece.decode(errors="backslashreplace"))
            raise InvalidRequestError(f"A boundary lies inside the token {shown}, which cannot be split.", "texts")
        for window in tokens.windows:
            if position < (scored := len(window.token_ids) - window.context_length):
                break
            position -= scored
        before = window.context_length + position
        return Window(window.token_ids[: before + 1], before).ask(detokenize=False, mass_mask=self._mask(first_part))

    def _with_one_more(self, windows: list[Window]) -> list[Window]:
        """What could follow the text is read at a further token. Any will do."""
        ids, context_length = windows[-1]
        if len(ids) < self._length:
            return [*windows[:-1], Window([*ids, ids[-1]], context_length)]
        return [*windows, Window([*ids[1:], ids[-1]], len(ids) - 1)]


def score_words(engine: LocalEngine, text: str, start_token: bool) -> list[Surprisal]:
    words = SurprisalScorer(engine.config, engine.tokenizer).text(text, SurprisalOptions(), start_token)
    return words.read(outputs_of(engine, words.asks()))
