"""The least time that a workload can take on this machine."""

import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def probe(threads):
    """Gives a function that measures (GFLOP/s, GB/s) afresh."""
    with tempfile.TemporaryDirectory() as folder:
        source, program = Path(__file__).with_name("ceiling.cpp"), Path(folder, "ceiling")
        flags = ["-std=c++17", "-O3", "-march=native", "-ffp-contract=fast", "-pthread"]
        subprocess.run(["c++", *flags, source, "-o", program], check=True)
        with subprocess.Popen(
            [program, str(threads)], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        ) as child:

            def measure():
                print(file=child.stdin, flush=True)
                return tuple(map(float, child.stdout.readline().split()))

            yield measure


def least_seconds(passes, model, weight_bytes, gflops, gb_per_s):
    """Each pass takes the longer of its arithmetic and one reading of the weights."""
    output_layer = model.vocab_size * model.hidden_size
    layers = model.size.weights - output_layer * (1 if model.tied else 2)
    attention = 2 * sum(layer.mixer.shape.query_heads * layer.mixer.shape.head_dim for layer in model.layers)
    return sum(
        max(2 * (rows * (layers + attention * context) + scored * output_layer) / gflops, weight_bytes / gb_per_s) / 1e9
        for rows, scored, context in passes
    )
