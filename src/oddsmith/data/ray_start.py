"""Joins a Ray cluster, or starts a local one that contacts nothing outside the machine."""

import atexit
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from oddsmith.errors import OddsmithError


def _settle_token(spare: Path) -> None:
    """Ray keeps its authentication token under HOME, on which its processes will not agree. So the path is named."""
    if os.environ.get("RAY_AUTH_TOKEN") or os.environ.get("RAY_AUTH_TOKEN_PATH"):
        return
    path = Path.home() / ".ray" / "auth_token"
    if not path.is_file():
        (path := spare).touch(mode=0o600)
        path.write_text(secrets.token_hex(32))
    os.environ["RAY_AUTH_TOKEN_PATH"] = str(path)


@contextmanager
def _environment_with(variables: dict[str, str]) -> Iterator[None]:
    """Afterwards the environment is as it was, whatever else was set meanwhile."""
    before = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)


def start_ray(**options: Any) -> None:
    """Does nothing if this process has Ray already. Keywords go to `ray.init`."""
    try:
        import ray.data
    except ImportError as error:
        raise OddsmithError('This needs Ray Data. Install Oddsmith with its extra: pip install ".[ray]"') from error
    from ray._private import ray_constants, services

    if ray.is_initialized():
        return
    address = options.get("address") or os.environ.get("RAY_ADDRESS")
    if address != "local" and (address or services.find_bootstrap_address(None)):
        ray.init(**options)
        return

    from huggingface_hub.constants import HF_HOME

    # Ray asks the clouds' metadata addresses who hosts it, even with usage statistics off, unless it finds this file.
    home = tempfile.mkdtemp(prefix="oddsmith-ray-")
    atexit.register(shutil.rmtree, home, ignore_errors=True)
    Path(home, "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
    _settle_token(Path(home, "token"))
    # These two are for good. Ray Data reads the first whenever a job runs. Without the second, this process and
    # any that it starts would swap the loopback address for one that the network can reach.
    os.environ.update({"RAY_USAGE_STATS_ENABLED": "0", ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0"})
    # Workers get the real home back, for their models and credentials.
    runtime_env = dict(options.pop("runtime_env", None) or {})
    runtime_env["env_vars"] = {"HOME": str(Path.home()), **runtime_env.get("env_vars", {})}
    local = {"address": "local", "include_dashboard": False, "_node_ip_address": "127.0.0.1"}
    # Ray set this constant from the environment on import, which was too early to keep this process on loopback.
    clusters_enabled = ray_constants.ENABLE_RAY_CLUSTER
    ray_constants.ENABLE_RAY_CLUSTER = False
    try:
        with _environment_with({"HOME": home, "HF_HOME": HF_HOME}):
            ray.init(**local | options, runtime_env=runtime_env)
    finally:
        ray_constants.ENABLE_RAY_CLUSTER = clusters_enabled
