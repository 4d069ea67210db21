import pytest
import torch
import transformers
from helpers import first, ids, run


def test_transformers_processors_give_what_its_generate_gives(llm, oracle):
    class Untyped(transformers.LogitsProcessor):
        def __call__(self, input_ids, scores):
            scores[:, 400:] = -torch.inf
            scores[:, input_ids[0, 0]] += 3
            return scores

    def typed(input_ids: torch.LongTensor, scores: torch.FloatTensor):
        return scores.scatter(1, input_ids[:, -1:], -1e9)

    theirs = transformers.LogitsProcessorList([Untyped(), transformers.RepetitionPenaltyLogitsProcessor(1.5), typed])
    (expected,) = oracle.generate(ids(9), logits_processor=theirs, max_new_tokens=12)
    for processors in (theirs, [theirs]):
        output = first(llm, ids(9), temperature=0, max_tokens=12, ignore_eos=True, logits_processors=processors)
        assert output.token_ids == expected


def annotated(output_ids: list[int], logits: torch.Tensor):
    assert isinstance(logits, torch.Tensor)
    return logits + 1e4 * (torch.arange(len(logits)) == 7 + len(output_ids))


def by_method(prompt_ids, output_ids, logits):
    return logits.index_fill(0, torch.tensor([7 + len(output_ids)]), 1e4).bfloat16()


def by_function(output_ids, logits):
    mask = torch.full_like(logits, -torch.inf)
    mask[7 + len(output_ids)] = 0
    return logits * torch.ones(1, requires_grad=True) + mask


@pytest.mark.parametrize("processor", [annotated, by_method, by_function])
def test_a_processor_for_one_row_gets_a_tensor(llm, processor):
    assert first(llm, "The", max_tokens=3, logits_processors=[processor]).token_ids == [7, 8, 9]


def test_a_processor_that_takes_neither_says_why(llm):
    output = run(llm, "The", logits_processors=[lambda output_ids, logits: logits.masked_fill(torch.ones(2) > 0, 0)])
    assert "no attribute 'masked_fill'" in output.error
    assert "given a tensor: The " in output.error
