"""Word surprisal on GPT-2, beside minicons, which must be importable."""

import itertools
import re
from pydoc_data.topics import topics
from statistics import median

from timing import timed

from oddsmith import LLM

MODEL = "openai-community/gpt2"
AWKWARD = ["Café naïve résumé, señor.", "He wrote 我喜欢猫 on the board.", "The owl 🦉 saw a family 👩‍👩‍👧 pass."]


def sentences():
    """From the language reference that comes with Python."""
    paragraphs = (" ".join(paragraph.split()) for page in topics.values() for paragraph in page.split("\n\n"))
    found = (sentence for paragraph in paragraphs for sentence in re.split(r"(?<=\.) ", paragraph))
    prose = dict.fromkeys(one for one in found if re.fullmatch(r"[A-Z]\S*( \S+){5,29}\.", one))
    return [*AWKWARD, *prose][:1000]


def minicons_words(scorer, texts, corrected, batch_size):
    """Batches of similar length, which waste the least on padding."""
    by_length, words = sorted(texts, key=lambda text: len(scorer.tokenizer.encode(text))), {}
    for start in range(0, len(texts), batch_size):
        batch = by_length[start : start + batch_size]
        scores = scorer.token_score(batch, surprisal=True, base_two=True, bos_token=True, bow_correction=corrected)
        for text, (_, *tokens) in zip(batch, scores, strict=True):
            ids = scorer.tokenizer.encode(text)
            numbers = itertools.accumulate(scorer.bow_subwords[token] for token in ids)
            groups = itertools.groupby(zip(numbers, tokens, strict=True), key=lambda pair: pair[0])
            words[text] = [sum(bits for _, (_, bits) in group) for _, group in groups]
    return [words[text] for text in texts]


def main(config, args, batch_size=8, corrections=(True, False)):
    from minicons.scorer import IncrementalLMScorer

    llm, scorer, texts = LLM(MODEL), IncrementalLMScorer(MODEL), sentences()
    print(f"{len(texts)} sentences, {sum(len(text.split()) for text in texts)} words\n")
    print("| Correction | Oddsmith, s | minicons, s | Largest difference, bits |\n|---|---|---|---|")
    for corrected in corrections:
        times = []
        for _ in range(args.rounds):
            llm.reset_prefix_cache()
            our_time, ours = timed(llm.surprisal, texts, boundary_correction=corrected, use_tqdm=False)
            their_time, theirs = timed(minicons_words, scorer, texts, corrected, batch_size)
            times.append((our_time, their_time))
        pairs = zip(itertools.chain(*ours), itertools.chain(*theirs), strict=True)
        difference = max(abs(word.surprisal - bits) for word, bits in pairs)
        our_time, their_time = map(median, zip(*times, strict=True))
        print(f"| {'On' if corrected else 'Off'} | {our_time:.1f} | {their_time:.1f} | {difference:.1e} |", flush=True)
