"""One request at a time, with guessing on and off."""

from statistics import median

from timing import timed
from workloads import PROSE, QUESTIONS

from oddsmith import LLM, SamplingParams

FIELDS = {
    "customer_full_name": {"enum": ["Ada Lovelace", "Charles Babbage"]},
    "preferred_contact_method": {"enum": ["email", "telephone", "letter"]},
    "has_active_subscription": {"type": "boolean"},
    "number_of_open_orders": {"type": "integer", "minimum": 0, "maximum": 99},
    "requires_follow_up_call": {"type": "boolean"},
    "shipping_country_code": {"enum": ["GB", "FR", "US"]},
}
RECORD = {"type": "object", "properties": FIELDS, "required": list(FIELDS), "additionalProperties": False}
RECORDS = {"type": "array", "items": RECORD, "minItems": 3, "maxItems": 3}
TEXT = " ".join(PROSE.split()[:130]).replace(" the ", " teh ", 2)
CASES = {
    "Editing a text": (f"Fix the spelling mistakes in this text, and repeat it in full:\n\n{TEXT}", {"temperature": 0}),
    "JSON, one record": ("Describe a customer as JSON.", {"structured_outputs": {"json": RECORD}}),
    "JSON, three records": ("Describe three customers as JSON.", {"structured_outputs": {"json": RECORDS}}),
    "A sampled story": ("Write a story about a lighthouse.", {"ignore_eos": True}),
    "No repeats possible": ("Write a story about a lighthouse.", {"ignore_eos": True, "no_repeat_ngram_size": 3}),
}


def main(config, args):
    engines = [LLM(args.model, enable_prefix_caching=False, num_speculative_tokens=most) for most in (None, 0)]
    print("| Request | Tokens out | Times as fast with guessing |\n|---|---|---|")
    for name, (question, fields) in CASES.items():
        ratios, counts = [], []
        for seed in range(3 * args.rounds):
            params = SamplingParams(max_tokens=200, seed=seed, logprobs=1, **fields)
            (fast, (on,)), (slow, (off,)) = (
                timed(llm.chat, [{"role": "user", "content": question}], params, False) for llm in engines
            )
            assert on.outputs == off.outputs
            ratios.append(slow / fast)
            counts.append(len(on.outputs[0].token_ids))
        print(f"| {name} | {median(counts):.0f} | {median(ratios):.2f} |")


def draft_model(config, args):
    """`--model` is the target. A ratio is of the time for all the questions, whose replies are checked to be equal."""
    options = {"num_speculative_tokens": 0}, {}, {"speculative_config": {"model": args.draft}}
    engines = [LLM(args.model, kv_cache_memory_bytes=512 << 20, max_model_len=1024, **own) for own in options]
    print("| Temperature | Tokens/s with no guessing | x with n-grams | x with the draft model | Range |")
    print("|---" * 5 + "|")
    for temperature in (0, 0.7):
        times, count = [], 0
        for seed, question in enumerate(QUESTIONS[: 4 * args.rounds]):
            params = SamplingParams(max_tokens=128, temperature=temperature, seed=seed, logprobs=1)
            runs = [timed(llm.chat, [{"role": "user", "content": question}], params, False) for llm in engines]
            first, *others = (outputs[0].outputs for _, outputs in runs)
            assert all(other == first for other in others)
            times.append([seconds for seconds, _ in runs])
            count += len(first[0].token_ids)
        plain, looked_up, drafted = map(sum, zip(*times, strict=True))
        each = [row[0] / row[2] for row in times]
        cells = f"{count / plain:.1f} | {plain / looked_up:.2f} | {plain / drafted:.2f}"
        print(f"| {temperature} | {cells} | {min(each):.2f}-{max(each):.2f} |")
