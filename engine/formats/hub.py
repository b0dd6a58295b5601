"""A repository on the Hugging Face Hub at one commit: its listing, downloads and failures."""

import logging
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Self, TypeVar

from engine.errors import InputError
from engine.events import only_warnings, progress

T = TypeVar("T")
TOKEN = re.compile(r"\bhf_[A-Za-z0-9]{30,}")
SILENT_BYTES = 16 << 20  # a smaller download reports no progress
RETRY_SECONDS = (1, 2, 4)
STATUS_ADVICE = {
    401: "HF_TOKEN is missing, wrong or expired",
    403: "give the token in HF_TOKEN permission to read this {kind} (a fine-grained token "
    "needs one for gated repositories), at huggingface.co/settings/tokens",
    429: "that is its rate limit: wait a few minutes, or set HF_TOKEN for a higher one",
}

# This logger warns of a snapshot without files, which is how a listing is cached.
logging.getLogger("huggingface_hub._snapshot_download").setLevel(logging.ERROR)


@dataclass(frozen=True)
class HubRepo:
    """A model or data set repository on the Hub, whose files are downloaded on demand."""

    name: str
    kind: Literal["model", "dataset"]
    folder: Path  # its snapshot in the cache
    sizes: Mapping[str, int] = field(compare=False, repr=False)  # of all its files, by path
    is_listed: bool = field(default=True, compare=False)  # if not, only cached files are known

    @classmethod
    def open(cls, name: str, kind: Literal["model", "dataset"], revision: str | None) -> Self:
        from huggingface_hub import errors, get_cached_repo_tree  # slow, and often not needed

        if TOKEN.search(f"{name} {revision}"):  # never send a token as part of a URL
            raise InputError("an access token is not a name or revision; put it in HF_TOKEN", name)
        with _translate_errors(name, kind):
            folder = _snapshot(name, kind, revision)
        try:
            tree = get_cached_repo_tree(name, repo_type=kind, revision=folder.name)
        except errors.CachedRepoTreeNotFoundError:  # offline, in a cache that other tools filled
            files = filter(Path.is_file, folder.rglob("*"))
            sizes = {str(x.relative_to(folder)): x.stat().st_size for x in files}
            return cls(name, kind, folder, sizes, is_listed=False)
        return cls(name, kind, folder, {x.path: x.size for x in tree})

    @property
    def revision(self) -> str:
        """The commit's hash."""
        return self.folder.name

    def download(self, files: Iterable[str]) -> None:
        """Download the files that are not cached, as one piece of progress."""
        if not (missing := [x for x in files if not (self.folder / x).exists()]):
            return
        from huggingface_hub import hf_hub_download

        total = sum(self.sizes.get(file, 0) for file in missing)
        quietly = only_warnings() if total < SILENT_BYTES else nullcontext()
        with quietly, progress(None, total) as advance:
            bar = _progress_bar(lambda nbytes: advance(nbytes, f"of {self.name}"))
            options = {"repo_type": self.kind, "revision": self.revision, "tqdm_class": bar}
            for file in missing:
                with _translate_errors(self.name, self.kind, file):
                    hf_hub_download(self.name, file, **options)

    def fetch(self, file: str) -> Path:
        """Return the local path of a file, downloading it if necessary."""
        self.download([file])
        return self.folder / file


def _snapshot(name: str, kind: str, revision: str | None) -> Path:
    """Resolve a revision to its snapshot folder in the cache, and cache its list of files."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    def attempt() -> Path:
        with disable_progress_bars():
            folder = snapshot_download(name, repo_type=kind, revision=revision, allow_patterns=[])
        return Path(folder)

    return with_retries(attempt)


def with_retries(request: Callable[[], T]) -> T:
    """Make a request that the client does not retry itself, again after any transient failure."""
    from huggingface_hub.utils import httpx  # type: ignore[attr-defined]

    for seconds in RETRY_SECONDS:
        try:
            return request()
        except (OSError, httpx.HTTPError) as error:
            if not any(x and is_transient(x) for x in (error, error.__cause__)):
                raise
        time.sleep(seconds)
    return request()


def _progress_bar(advance: Callable[[int], None]) -> Any:
    """Return a tqdm class for one download, which draws nothing and calls `advance` instead."""
    from huggingface_hub.utils.tqdm import tqdm

    class Bar(tqdm):
        def __init__(self, initial: int = 0, **_: Any):
            super().__init__(disable=True)  # type: ignore[no-untyped-call]
            self.update(initial)

        def update(self, n: int = 1) -> None:
            if n:
                advance(n)

        def update_transfer(self, *_: Any, **__: Any) -> None:
            """Ignore Xet's second count of the same bytes, which would get a bar of its own."""

        set_transfer_postfix_str = update_transfer

    return Bar


def is_transient(error: BaseException) -> bool:
    """Return whether the Hub was busy or the connection dropped, so that a retry may succeed."""
    from huggingface_hub import errors
    from huggingface_hub.utils import httpx  # type: ignore[attr-defined]

    if isinstance(error, errors.HfHubHTTPError):
        return error.response.status_code in (408, 429, 500, 502, 503, 504)
    return isinstance(error, httpx.RemoteProtocolError | httpx.ReadError | httpx.ReadTimeout)


@contextmanager
def _translate_errors(name: str, kind: str, file: str | None = None) -> Iterator[None]:
    """Turn huggingface_hub's errors into InputErrors that give the cause and the remedy."""
    from huggingface_hub import errors
    from huggingface_hub.utils import httpx  # type: ignore[attr-defined]

    try:
        yield
    except errors.LocalEntryNotFoundError as error:  # it wraps the real network error
        raise InputError(_explain(error.__cause__ or error, kind, file), name) from None
    except (httpx.HTTPError, errors.HFValidationError, errors.XetDownloadError) as error:
        raise InputError(_explain(error, kind, file), name) from None


def _explain(error: BaseException, kind: str, file: str | None) -> str:
    from huggingface_hub import errors

    kind = kind.replace("dataset", "data set")
    absent = f"{file} is not cached" if file else "not a folder or cached"
    match error:
        case errors.GatedRepoError():
            return f"this {kind} is gated: accept its terms on huggingface.co, then set HF_TOKEN"
        case errors.RevisionNotFoundError():
            return f"the Hub has no such revision of this {kind}"
        case errors.RemoteEntryNotFoundError():
            return f"it has no {file}"
        case errors.RepositoryNotFoundError() | errors.HFValidationError():
            return f"neither a folder here nor a {kind} on the Hub (a private one needs HF_TOKEN)"
        case errors.OfflineModeIsEnabled():
            return f"{absent}, and HF_HUB_OFFLINE is set; unset it for one run, to download it"
        case errors.HfHubHTTPError():
            status = error.response.status_code
            detail = f" ({error.server_message})" if error.server_message else ""
            advice = STATUS_ADVICE.get(status, "try again later").format(kind=kind)
            return f"{absent}, and the Hub answered {status}{detail}; {advice}"
    if is_transient(error):
        return f"{absent}, and the connection to the Hub keeps dropping ({error}); try again"
    advice = "check the network, any proxy, and HF_ENDPOINT"
    return f"{absent}, and the Hub is out of reach ({error}); {advice}"
