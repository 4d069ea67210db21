import os
import signal
import threading
import time


class Faults:
    """A plugin that misbehaves on request."""

    def for_request(self, params):
        fault = (params.extra_args or {}).get("fault")

        def processor(output_ids, logits):
            if fault == "slow":
                time.sleep(0.01)
            elif fault == "computes" and not output_ids:
                end = time.monotonic() + 2
                while time.monotonic() < end:
                    pass
            elif len(output_ids) == 3 and fault == "deadlock":
                threading.Event().wait()
            elif fault == "impure":
                time.sleep(0.01)
                logits[2 + (os.getpid() + len(output_ids)) % 300] = float("inf")
            elif len(output_ids) == 3 and fault == "raise":
                raise RuntimeError("on purpose")
            elif len(output_ids) == 3 and fault == "crash":
                os.kill(os.getpid(), signal.SIGKILL)
            return logits

        return processor if fault else None
