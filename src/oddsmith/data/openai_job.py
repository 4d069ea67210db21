"""`oddsmith run-batch`: OpenAI's batch format, a request on each line."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import orjson
import pydantic

from oddsmith.analysis.scoring import Scorer
from oddsmith.base import checks as check
from oddsmith.base.json_data import JsonObject
from oddsmith.config import EngineArgs
from oddsmith.data.blocks import in_blocks
from oddsmith.data.file_job import CHECKPOINT_SECONDS, FileJob, Numbered
from oddsmith.data.journal import Journal
from oddsmith.data.ordered_runner import OrderedRunner
from oddsmith.data.progress import FinishedRows
from oddsmith.data.readers import Reader, Record
from oddsmith.data.schema import Row
from oddsmith.data.worker import row_seed, stable_hash
from oddsmith.decoding.request import Request
from oddsmith.engine.fingerprint import with_adapter
from oddsmith.errors import InvalidRequestError, OddsmithError
from oddsmith.frontend.frontend import under_adapter
from oddsmith.frontend.local import LocalEngine
from oddsmith.outputs import RequestOutput
from oddsmith.protocol import errors
from oddsmith.protocol.body_checker import BodyChecker
from oddsmith.protocol.decisions import Decisions, DecisionsRequest
from oddsmith.protocol.embeddings import EmbeddingReply, EmbeddingRequest
from oddsmith.protocol.replies import WholeReply, envelope
from oddsmith.protocol.routes import GENERATING_ROUTES, reply_to
from oddsmith.protocol.translate import AnyGeneration, Translator, in_the_words_of

_Body = AnyGeneration | DecisionsRequest | EmbeddingRequest
_ROUTES: dict[str, type[_Body]] = {
    **GENERATING_ROUTES,
    "/v1/decisions": DecisionsRequest,
    "/v1/embeddings": EmbeddingRequest,
}


class _AdmittedLine(NamedTuple):
    record: Record
    id: str
    reply: WholeReply | Exception
    requests: list[Request]


class _Answer(NamedTuple):
    line: bytes
    error: str | None
    tokens: int

    @property
    def size(self) -> int:
        return len(self.line)


class _Answerer:
    def __init__(self, args: EngineArgs, names: list[str], seed: int, started: int) -> None:
        self._engine, self._seed, self._started = LocalEngine(args), seed, started
        self._translator = Translator(self._engine.config, self._engine.tokenizer)
        self._scorer = Scorer(self._engine.config, self._engine.tokenizer)
        self._names = names or [self._engine.config.model_name]
        self._body_checker = BodyChecker(self._names, self._engine.adapters)

    def run(self, records: Numbered) -> Iterator[_Answer]:
        lines = (self._admit(number, record) for number, record in records)
        for line, outputs in OrderedRunner[_AdmittedLine](self._engine).run((line, line.requests) for line in lines):
            yield _answer(line, outputs)

    def _admit(self, number: int, record: Record) -> _AdmittedLine:
        id = f"{stable_hash(f'id {self._seed} {number}'.encode()):016x}"
        try:
            body = self._body(record)
            about = envelope(self._engine.fingerprint.text, id, body.model or self._names[0])
            about["created"] = self._started
            with in_the_words_of(body):
                reply, requests = self._requests(body, about, number)
        except (OddsmithError, pydantic.ValidationError) as error:
            return _AdmittedLine(record, id, error, [])
        about["system_fingerprint"] = with_adapter(about["system_fingerprint"], requests[0].adapter)
        return _AdmittedLine(record, id, reply, requests)

    def _requests(self, body: _Body, about: JsonObject, number: int) -> tuple[WholeReply, list[Request]]:
        engine, adapter = self._engine, self._body_checker.lora_request(body)
        if isinstance(body, DecisionsRequest):
            self._translator.check_variables(body.chat_template_kwargs)
            decisions = Decisions(body, about, self._scorer, engine.tokenizer, engine.config.context_length)
            return decisions, engine.admit_final(under_adapter(decisions.asks, adapter))
        if isinstance(body, EmbeddingRequest):
            asks = under_adapter(body.asks(engine.config), adapter)
            return EmbeddingReply(body, about), engine.admit_final(asks, body.tokenization)
        translated = self._translator.translate(body)
        if translated.params.seed is None:
            translated.params.seed = row_seed(self._seed, number)
        requests = engine.admit_final(under_adapter(translated.asks, adapter), translated.tokenization)
        return reply_to(body, translated, about, engine.tokenizer, tokens_as_ids=False), requests

    def _body(self, record: Record) -> _Body:
        if record.fault:
            raise record.fault
        check.text("custom_id", record.cells.get("custom_id"))
        check.one_of("method", record.cells.get("method", "POST"), ["POST"])
        kind = _ROUTES[check.one_of("url", record.cells.get("url"), _ROUTES)]
        body = kind.model_validate(check.mapping("body", record.cells.get("body")))
        self._body_checker.check(body)
        if isinstance(body, AnyGeneration) and body.stream:
            raise InvalidRequestError("A request in a batch cannot stream. Leave out stream.", "stream")
        return body


def _answer(admitted: _AdmittedLine, outputs: list[RequestOutput]) -> _Answer:
    record, id, reply, _ = admitted
    custom_id = record.cells.get("custom_id")

    def line(status: int, body: JsonObject | None, failure: JsonObject | None) -> bytes:
        fields = {
            "id": f"oddsmith-{id}",
            "custom_id": custom_id if isinstance(custom_id, str) else None,
            "response": {"status_code": status, "request_id": f"oddsmith-batch-{id}", "body": body},
            "error": failure,
        }
        return orjson.dumps(fields, option=orjson.OPT_APPEND_NEWLINE)

    try:
        if isinstance(reply, Exception):
            raise reply
        body = reply.whole(outputs)
    except (OddsmithError, pydantic.ValidationError) as error:
        status, message, param = errors.describe(error)
        message = f"{record.place}: {message}"
        return _Answer(line(status, None, errors.error_body(status, message, param)), message, 0)
    return _Answer(line(200, body, None), None, body["usage"]["total_tokens"])


class OpenAIJob(FileJob):
    def __init__(
        self, source: Path, target: Path, args: EngineArgs, names: list[str], note: Callable[[str], None]
    ) -> None:
        super().__init__(Reader(source, "jsonl", ["custom_id", "method", "url", "body"]), [target], args, note)
        self._names = names

    def settings(self) -> Row:
        return {"command": "run-batch", "served_model_name": self._names}

    def blocks(self, records: Numbered, seed: int, journal: Journal) -> Iterator[FinishedRows]:
        answers = _Answerer(self.args, self._names, seed, journal.started).run(records)
        for block in in_blocks(answers, CHECKPOINT_SECONDS):
            yield FinishedRows(
                rows=len(block),
                errors=[answer.error for answer in block if answer.error],
                tokens=sum(answer.tokens for answer in block),
                payload=b"".join(answer.line for answer in block),
            )

    def assemble(self, journal: Journal, *drafts: Path) -> None:
        with drafts[0].open("wb") as stream:
            stream.writelines(journal.payloads())
