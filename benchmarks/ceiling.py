"""The least time that a workload can take on this machine."""

import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path
from statistics import median

import numpy as np
from timing import rate_of

from oddsmith.models.layers.attention import SelfAttention

TARGETS = {"avx512": ["-march=native"], "avx2": ["-mavx2", "-mfma"], "baseline": [], "neon": []}


@contextmanager
def probe(backend):
    """Gives a function that measures (GFLOP/s, GB/s) afresh, with the instructions that the backend has."""
    with tempfile.TemporaryDirectory() as folder:
        source, program = Path(__file__).with_name("ceiling.cpp"), Path(folder, "ceiling")
        flags = ["-std=c++17", "-O3", *TARGETS[backend.isa], "-ffp-contract=fast", "-pthread"]
        subprocess.run(["c++", *flags, source, "-o", program], check=True)
        with subprocess.Popen(
            [program, str(backend.num_threads)], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        ) as child:

            def measure():
                print(file=child.stdin, flush=True)
                return tuple(map(float, child.stdout.readline().split()))

            yield measure


def _active_in_layers(model):
    return sum(layer.mixer.weights + layer.feed_forward.active_weights for layer in model.layers)


def least_seconds(passes, model, weight_bytes, gflops, gb_per_s):
    """Each pass takes the longer of its arithmetic and one reading of the weights. A recurrent state counts as free."""
    output_layer, layers = model.vocab_size * model.hidden_size, _active_in_layers(model)
    shapes = [layer.mixer.shape for layer in model.layers if isinstance(layer.mixer, SelfAttention)]
    attention = 2 * sum(shape.query_heads * shape.head_dim for shape in shapes)
    return sum(
        max(2 * (rows * (layers + attention * context) + scored * output_layer) / gflops, weight_bytes / gb_per_s) / 1e9
        for rows, scored, context in passes
    )


def share_of(llm, model, workload, measure, rounds):
    """The median rate and share of the ceiling, for 16-bit weights. Only those that one token uses count."""
    active_bytes, rates, shares = 2 * (_active_in_layers(model) + model.vocab_size * model.hidden_size), [], []
    for _ in range(rounds):
        before = measure()
        rates.append(rate_of(llm, workload))
        least = least_seconds(workload.passes, model, active_bytes, *np.maximum(before, measure()))
        shares.append(least * rates[-1] / workload.units)
    return median(rates), median(shares)
