import time

from oddsmith import SamplingParams


def timed(function, *arguments, **options):
    start = time.perf_counter()
    result = function(*arguments, **options)
    return time.perf_counter() - start, result


def rate_of(llm, workload, **options):
    seconds, _ = timed(llm.generate, workload.prompts(), SamplingParams(**workload.params), use_tqdm=False, **options)
    return workload.units / seconds
