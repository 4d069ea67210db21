"""Fetching from the Hugging Face Hub. Its client is slow to import, so that waits until it is needed."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from oddsmith.base.secret import Secret
from oddsmith.errors import ModelLoadError, first_line


def split_name(name: str) -> tuple[str, str | None, str | None]:
    """The repository, and the file or the tag that follows it."""
    place, colon, tag = name.partition(":")
    if colon:
        return place, None, tag
    parts = name.split("/", 2)
    return "/".join(parts[:2]), parts[2] if len(parts) == 3 else None, None


def revealed(hf_token: object) -> str | bool | None:
    if isinstance(hf_token, Secret):
        return hf_token.revealed
    return False if hf_token is False else None


def fetch_snapshot(
    name: str, revision: str | None, cache: str | None, token: str | bool | None, files: list[str]
) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    class NoBar(tqdm):
        def __init__(self, *args: object, **options: object) -> None:
            super().__init__(*args, **{**options, "disable": True})  # type: ignore[no-untyped-call]

    at_revision = f" at revision {revision!r}" if revision else ""
    with _fetching(f"the model {name!r}{at_revision}"):
        return Path(
            snapshot_download(
                name, revision=revision, cache_dir=cache, token=token, allow_patterns=files, tqdm_class=NoBar
            )
        )


def fetch_file(repo: str, name: str, commit: str, cache: str | None, token: str | bool | None, note: str) -> Path:
    """`note` follows the file's name in an error."""
    from huggingface_hub import hf_hub_download

    with _fetching(f"{name} of {repo!r}{note}"):
        return Path(hf_hub_download(repo, name, revision=commit, cache_dir=cache, token=token))


def listed_files(repo: str, commit: str, cache: str | None) -> list[str] | None:
    """Fetching a snapshot has cached the list, unless we are offline and another program filled the cache."""
    from huggingface_hub import get_cached_repo_tree
    from huggingface_hub.errors import CachedRepoTreeNotFoundError

    try:
        return [file.path for file in get_cached_repo_tree(repo, revision=commit, cache_dir=cache)]
    except CachedRepoTreeNotFoundError:
        return None


@contextmanager
def _fetching(what: str) -> Iterator[None]:
    """Turns whatever the Hub's client raises into one line."""
    from huggingface_hub.errors import GatedRepoError

    try:
        yield
    except GatedRepoError as error:
        # The Hub knows whether a token is missing, or a request for access is still to be made or granted.
        advice = " ".join((error.server_message or str(error)).split())
        raise ModelLoadError(
            f"Could not fetch {what}: the model is gated. Ask for access on its page, then run `hf auth login` "
            f"or set hf_token. Hugging Face says: {advice}"
        ) from error
    except Exception as error:
        raise ModelLoadError(
            f"Could not fetch {what} from Hugging Face. Check the name and the connection, run "
            f"`hf auth login` if the model is private, or give a folder. ({first_line(error.__cause__ or error, 160)})"
        ) from error
