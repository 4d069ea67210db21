"""`oddsmith run-batch`: OpenAI's batch format, a request on each line."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import orjson
import pydantic

from oddsmith.base import checks as check
from oddsmith.config import EngineArgs
from oddsmith.data.file_job import CHECKPOINT_SECONDS, Block, FileJob, Numbered
from oddsmith.data.journal import Journal
from oddsmith.data.ordered_runner import OrderedRunner
from oddsmith.data.readers import Reader, Record
from oddsmith.data.schema import Row
from oddsmith.data.worker import Result, in_blocks, row_seed, stable_hash
from oddsmith.decoding.continuation import RequestSpec
from oddsmith.errors import InvalidRequestError, OddsmithError
from oddsmith.llm_engine import LLMEngine
from oddsmith.outputs import RequestOutput
from oddsmith.protocol import errors
from oddsmith.protocol.body_checker import BodyChecker
from oddsmith.protocol.replies import Reply, envelope, reply_to
from oddsmith.protocol.requests import ChatRequest, CompletionRequest
from oddsmith.protocol.translate import Translator, in_the_words_of

_ROUTES: dict[str, type[ChatRequest | CompletionRequest]] = {
    "/v1/chat/completions": ChatRequest,
    "/v1/completions": CompletionRequest,
}


class _Answerer:
    def __init__(self, args: EngineArgs, names: list[str], seed: int, started: int) -> None:
        self._engine = LLMEngine.from_engine_args(args)
        self._setup, self._seed, self._started = self._engine._setup, seed, started
        self._translator = Translator(self._setup)
        self._names = names or [self._setup.files.name]
        self._vetter = BodyChecker(self._names)

    def run(self, records: Numbered) -> Iterator[Result]:
        for (record, id, reply), outputs in OrderedRunner(self._engine).run(self._admit(*record) for record in records):
            line, tokens = self._line(record, id, reply, outputs)
            data = orjson.dumps(line)
            yield Result(data, {"error": line["error"], "tokens": tokens}, len(data))

    def _admit(self, number: int, record: Record) -> tuple[tuple[Record, str, Reply | Exception], list[RequestSpec]]:
        id = f"{stable_hash(f'id {self._seed} {number}'.encode()):016x}"
        try:
            request = self._request(record)
            with in_the_words_of(request):
                translated = self._translator.translate(request)
                if translated.params.seed is None:
                    translated.params.seed = row_seed(self._seed, number)
                requests = [(prompt, translated.params) for prompt in translated.prompts]
                specs = self._engine._admission.admit_all(requests, translated.tokenization)
        except (OddsmithError, pydantic.ValidationError) as error:
            return (record, id, error), []
        about = envelope(self._setup, id, request.model or self._names[0]) | {"created": self._started}
        return (record, id, reply_to(request, about, self._setup.tokenizer, tokens_as_ids=False)), specs

    def _request(self, record: Record) -> ChatRequest | CompletionRequest:
        if record.fault:
            raise record.fault
        check.text("custom_id", record.cells.get("custom_id"))
        check.one_of("method", record.cells.get("method", "POST"), ["POST"])
        kind = _ROUTES[check.one_of("url", record.cells.get("url"), _ROUTES)]
        request = kind.model_validate(check.mapping("body", record.cells.get("body")))
        self._vetter.vet(request)
        if request.stream:
            raise InvalidRequestError("A request in a batch cannot stream. Leave out stream.", "stream")
        return request

    def _line(self, record: Record, id: str, reply: Reply | Exception, outputs: list[RequestOutput]) -> tuple[Row, int]:
        body: Any = None
        failure = None
        try:
            if isinstance(reply, Exception):
                raise reply
            body = reply.whole(outputs)
        except (OddsmithError, pydantic.ValidationError) as error:
            status, message, param = errors.describe(error)
            failure = errors.error_body(status, f"{record.place}: {message}", param)
        response = {"status_code": failure["error"]["code"] if failure else 200, "request_id": f"oddsmith-batch-{id}"}
        custom_id = record.cells.get("custom_id")
        line = {"id": f"oddsmith-{id}", "custom_id": custom_id if isinstance(custom_id, str) else None}
        return line | {"response": response | {"body": body}, "error": failure}, body["usage"][
            "total_tokens"
        ] if body else 0


class OpenAIJob(FileJob):
    def __init__(
        self, source: Path, target: Path, args: EngineArgs, names: list[str], note: Callable[[str], None]
    ) -> None:
        super().__init__(Reader(source, "jsonl", ["custom_id", "method", "url", "body"]), [target], args, note)
        self._names = names

    def settings(self) -> Row:
        return {"command": "run-batch", "served_model_name": self._names}

    def blocks(self, records: Numbered, seed: int, started: int) -> Iterator[Block]:
        results = _Answerer(self.args, self._names, seed, started).run(records)
        return (
            Block(
                len(block),
                [result.columns["error"]["error"]["message"] for result in block if result.columns["error"]],
                sum(result.columns["tokens"] for result in block),
                b"".join(result.source + b"\n" for result in block),
            )
            for block in in_blocks(results, CHECKPOINT_SECONDS)
        )

    def assemble(self, journal: Journal, *drafts: Path) -> None:
        with drafts[0].open("wb") as stream:
            stream.writelines(journal.payloads())
