"""OpenAI's Decisions API. A question becomes a conversation, and its options are weighed as the reply."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Annotated, Literal, NamedTuple

from pydantic import Field

from oddsmith.analysis.classification import Classification
from oddsmith.analysis.scoring import Scorer
from oddsmith.base import checks as check
from oddsmith.base.json_data import JsonObject, json_safe
from oddsmith.frontend.chat import WITHOUT_THINKING, ChatPrompt, chat_prompt
from oddsmith.frontend.frontend import Ask, scoring_asks
from oddsmith.frontend.prompts import too_long
from oddsmith.outputs import ClassificationOutput, RequestOutput
from oddsmith.protocol.replies import WholeReply
from oddsmith.protocol.requests import Body, Many, ModelRequest
from oddsmith.protocol.responses import Closed
from oddsmith.protocol.responses_api.items import Content, Input, as_messages, content_text
from oddsmith.protocol.responses_api.reply import usage
from oddsmith.protocol.responses_api.shapes import ResponseUsage
from oddsmith.text.length import far_exceeds
from oddsmith.text.tokenizer import Tokenizer

_MOST_QUESTIONS, _MOST_OPTIONS = 400, 255


class _Option(NamedTuple):
    text: str
    """As the prompt lists it, and as the model would answer."""
    description: str | None
    identity: JsonObject
    """The fields by which an answer names it."""


class _Question(Body):
    instructions: Content
    name: str | None = None


class Predicate(_Question):
    type: Literal["predicate"]

    def options(self) -> list[_Option]:
        return [_Option("Yes", None, {"value": True}), _Option("No", None, {"value": False})]


class Choice(Body):
    value: str | bool
    description: str | None = None


class ChoiceQuestion(_Question):
    type: Literal["choice"]
    choices: Many[Choice] = Field(min_length=2, max_length=_MOST_OPTIONS)

    def options(self) -> list[_Option]:
        """The string "true" is quoted if the boolean is a choice too."""
        booleans = {str(choice.value).lower() for choice in self.choices if isinstance(choice.value, bool)}

        def text(value: str | bool) -> str:
            if isinstance(value, bool):
                return str(value).lower()
            return f'"{value}"' if value in booleans or not value else value

        return [_Option(text(choice.value), choice.description, {"value": choice.value}) for choice in self.choices]


class Level(Body):
    label: str = Field(min_length=1)
    description: str | None = None


class ScoreQuestion(_Question):
    type: Literal["score"]
    levels: Many[Level] = Field(min_length=2, max_length=_MOST_OPTIONS)

    def options(self) -> list[_Option]:
        levels = enumerate(self.levels)
        return [_Option(one.label, one.description, {"value": value, "label": one.label}) for value, one in levels]


Question = Annotated[Predicate | ChoiceQuestion | ScoreQuestion, Field(discriminator="type")]


class DecisionsRequest(ModelRequest):
    input: Input
    questions: Many[Question] = Field(min_length=1, max_length=_MOST_QUESTIONS)
    chat_template_kwargs: JsonObject | None = None
    cache_salt: str | None = None
    priority: int | None = None

    @property
    def option_count(self) -> int:
        return sum(len(question.options()) for question in self.questions)


class OptionProbability(Closed):
    value: str | bool | int
    label: str | None = None
    probability: float
    logprob: float


class Answer(Closed):
    type: Literal["predicate", "choice", "score"]
    name: str | None
    probability: float | None = None
    choice: str | bool | None = None
    score: float | None = None
    probabilities: list[OptionProbability]
    confidence: float
    total_probability: float


class Decision(Closed):
    model: str
    system_fingerprint: str
    answers: list[Answer]
    usage: ResponseUsage


def _asking(messages: list[JsonObject], question: Question) -> list[JsonObject]:
    """The question comes last, so that the input is a prefix that all questions share."""
    if isinstance(question, Predicate):
        request = "Answer Yes or No."
    else:
        # After a list with dashes, small models put far less probability on the options themselves.
        lines = (f"{text}: {about}" if about else text for text, about, _ in question.options())
        request = "\n".join(["Options:", *lines, "Reply with one option and nothing else."])
    text = f"{content_text(question.instructions)}\n{request}"
    if messages and messages[-1]["role"] == "user":
        return [*messages[:-1], {"role": "user", "content": f"{messages[-1]['content']}\n\n{text}"}]
    return [*messages, {"role": "user", "content": text}]


def _spellings(options: Sequence[_Option], prompt: ChatPrompt) -> dict[str, list[str]]:
    """A model may begin with a capital, and with a space where its prompt does not end in one."""
    texts = [option.text for option in options]
    check.require(len(set(texts)) == len(texts), "questions", "A question's options must differ from each other.")
    leads = [""] if prompt.marked[-1:].isspace() else ["", " "]
    variants = {text: {text[0].upper() + text[1:], text[0].lower() + text[1:]} for text in texts}
    forms = {text: sorted({lead + form for lead in leads for form in (text, *variants[text])}) for text in texts}
    claims = Counter(form for own in forms.values() for form in own)
    return {text: [form for form in own if form == text or claims[form] == 1] for text, own in forms.items()}


class Decisions(WholeReply):
    """Makes the requests for one body, and its response from their outputs."""

    def __init__(
        self, body: DecisionsRequest, envelope: JsonObject, scorer: Scorer, tokenizer: Tokenizer, context_length: int
    ) -> None:
        self._body, self._envelope = body, envelope
        self._classifications: list[Classification] = []
        messages, asks = as_messages(body.input), list[Ask]()
        for question in body.questions:  # One at a time, so that an input that is too long is tokenized only once.
            asking, variables = _asking(messages, question), body.chat_template_kwargs
            prompt = chat_prompt(tokenizer, asking, variables, WITHOUT_THINKING, add_generation_prompt=True).at_answer()
            if far_exceeds(tokenizer, prompt.text, context_length):
                raise too_long(f"{len(prompt.text)} characters", context_length, context_length, "input")
            classification = Classification(scorer, prompt, _spellings(question.options(), prompt))
            if classification.longest > context_length:
                raise too_long(f"{classification.longest} tokens", context_length, context_length, "input")
            self._classifications.append(classification)
            asks += classification.asks()
        self.asks = scoring_asks(asks, body.cache_salt, body.priority)

    def whole(self, outputs: Sequence[RequestOutput]) -> JsonObject:
        unread = iter(outputs)
        results = [classification.read(unread) for classification in self._classifications]
        return {
            "model": self._envelope["model"],
            "system_fingerprint": self._envelope["system_fingerprint"],
            "answers": list(map(_answer, self._body.questions, results)),
            "usage": usage(outputs),
        }


def _answer(question: Question, result: ClassificationOutput) -> JsonObject:
    options, shares = question.options(), list(result.probabilities.values())
    answer: JsonObject = {"type": question.type, "name": question.name}
    if isinstance(question, Predicate):
        answer["probability"] = shares[0]
    elif isinstance(question, ChoiceQuestion):
        answer["choice"] = next(option.identity["value"] for option in options if option.text == result.label)
    else:
        answer["score"] = math.fsum(level * share for level, share in enumerate(shares))
    return answer | {
        "probabilities": [
            {**identity, "probability": result.probabilities[text], "logprob": json_safe(result.logprobs[text])}
            for text, _, identity in options
        ],
        "confidence": max(shares) * result.total_probability,
        "total_probability": result.total_probability,
    }
