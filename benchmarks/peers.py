"""Other engines, on the same weights and tokens."""

import importlib.util
import tempfile


def ctranslate2_beams(model, threads):
    """A function that runs a beam workload in float32, or None if CTranslate2 is not installed."""
    if not importlib.util.find_spec("ctranslate2"):
        return None
    import ctranslate2
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    with tempfile.TemporaryDirectory() as folder:
        ctranslate2.converters.TransformersConverter(model).convert(folder, force=True)
        generator = ctranslate2.Generator(folder, compute_type="float32", intra_threads=threads)

    def run(prompts, params):
        results = generator.generate_batch(
            [tokenizer.convert_ids_to_tokens(prompt) for prompt in prompts],
            beam_size=params.n,
            num_hypotheses=params.n,
            min_length=params.max_tokens,
            max_length=params.max_tokens,
            include_prompt_in_result=False,  # Lets it compute the prompt in one pass.
        )
        assert {len(ids) for result in results for ids in result.sequences_ids} == {params.max_tokens}

    return run
