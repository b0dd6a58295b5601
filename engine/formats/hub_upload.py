"""Uploading files to a model repository on the Hugging Face Hub, in one commit."""

import logging
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from json import JSONDecodeError
from pathlib import Path
from typing import NamedTuple, Self

from huggingface_hub import (
    CommitOperation,
    CommitOperationAdd,
    CommitOperationDelete,
    HfApi,
    errors,
    get_token,
)
from huggingface_hub.utils import httpx, validate_repo_id  # type: ignore[attr-defined]
from huggingface_hub.utils.tqdm import disable_progress_bars

from engine.errors import EntrenarError, InputError, RunError
from engine.events import info, progress
from engine.formats.hub import SILENT_BYTES, TOKEN, is_transient, with_retries

REPEAT = "push again, which sends only what is missing"
TOKENS = "huggingface.co/settings/tokens"
STATUS_ADVICE = {
    401: f"HF_TOKEN is missing, wrong or expired; set it to a write token from {TOKENS}",
    402: "the account has no room for it; free some storage, or change its plan",
    403: f"the token may not write here; check the owner's name, and its permissions at {TOKENS}",
    409: f"another change to the repository was under way; {REPEAT}",
    429: f"that is its rate limit; wait a few minutes, and {REPEAT}",
}


def require_repo_id(name: str) -> None:
    if TOKEN.search(name):  # never send a token as part of a URL
        raise InputError("an access token is not a repository's name; put it in HF_TOKEN")
    if not is_repo_id(name):
        raise InputError("expected a repository's id on the Hub, such as owner/name", name)


def is_repo_id(name: str) -> bool:
    try:
        validate_repo_id(name)
    except errors.HFValidationError:
        return False
    return True


class Destination(NamedTuple):
    """A model repository to upload to, with the files that it has."""

    name: str  # with its owner
    url: str
    files: list[str]

    @classmethod
    def open(cls, name: str, public: bool) -> Self:
        """Find a repository, or create it. The visibility of one that exists must be as asked."""
        api = HfApi()
        with _uploading(name):
            name = name if "/" in name else f"{with_retries(api.whoami)['name']}/{name}"
            try:
                found = with_retries(lambda: api.model_info(name))
            except errors.RepositoryNotFoundError:
                with_retries(lambda: api.create_repo(name, private=not public, exist_ok=True))
                return cls(name, f"{api.endpoint}/{name}", [])
        if found.private is public:
            if public:
                advice = "make it public in its settings, or leave out ‹public›"
                raise InputError(f"this repository is private; {advice}", name)
            raise InputError("this repository is public; pass ‹public›, or name another", name)
        return cls(name, f"{api.endpoint}/{name}", [x.rfilename for x in found.siblings or ()])

    def commit(self, files: Mapping[str, Path], deleted: Iterable[str], message: str) -> str:
        """Upload files under their names there, delete others, and return the commit's hash."""
        api, sizes = HfApi(), {name: path.stat().st_size for name, path in files.items()}
        added = {name: CommitOperationAdd(name, path) for name, path in files.items()}
        with _uploading(self.name), progress(None, sum(sizes.values())) as advance:
            for name in (x for x in added if sizes[x] > SILENT_BYTES):
                api.preupload_lfs_files(self.name, [added[name]], free_memory=False)
                advance(sizes[name], f"to {self.name}")
            operations: list[CommitOperation] = [
                *added.values(),
                *map(CommitOperationDelete, deleted),
            ]
            commit = api.create_commit(self.name, operations, commit_message=message)
            advance(sum(x for x in sizes.values() if x <= SILENT_BYTES), f"to {self.name}")
        return commit.oid


class _RetryLog(logging.Handler):
    """A handler that passes on what the client says of its retries, without signed queries."""

    def emit(self, record: logging.LogRecord) -> None:
        info(_without_token(re.sub(r"\?\S+", "", record.getMessage())))


@contextmanager
def _uploading(name: str) -> Iterator[None]:
    """Report the client's retries as events, and its errors with their cause and remedy."""
    logger = logging.getLogger("huggingface_hub")
    handlers, logger.handlers = logger.handlers, [_RetryLog()]
    try:
        with disable_progress_bars():
            yield
    except (httpx.HTTPError, ConnectionError, RuntimeError, ValueError) as error:
        raise _explained(error, name) from None
    finally:
        logger.handlers = handlers


def _explained(error: BaseException, name: str) -> EntrenarError:
    # The client wraps a file's failed upload in a RuntimeError.
    error = error.__cause__ or error if isinstance(error, RuntimeError) else error
    kind: type[EntrenarError] = RunError
    match error:
        case errors.HfHubHTTPError():
            status = error.response.status_code
            detail = f" ({error.server_message})" if error.server_message else ""
            advice = STATUS_ADVICE.get(status, f"{REPEAT}, later" if status >= 500 else "mend that")
            message = f"the Hub answered {status}{detail}; {advice}"
            kind = RunError if is_transient(error) else InputError
        case errors.OfflineModeIsEnabled():
            kind, message = InputError, "HF_HUB_OFFLINE is set; unset it to upload"
        case JSONDecodeError():
            message = f"the Hub's answer is no JSON, as when it is overloaded; {REPEAT}"
        case UnicodeError() | httpx.LocalProtocolError():
            kind, message = InputError, "HF_TOKEN has characters that no token has; copy it again"
        case httpx.ConnectError() | httpx.ConnectTimeout() | httpx.ProxyError():
            advice = "check the network, any proxy, and HF_ENDPOINT"
            message = f"the Hub is out of reach ({error}); {advice}"
        case httpx.TransportError():
            message = f"the connection to the Hub dropped ({error}); {REPEAT}"
        case ValueError():  # such as a card that the Hub rejects
            kind, message = InputError, " ".join(str(error).split())
        case _:
            message = f"the upload failed ({error}); {REPEAT}"
    return kind(_without_token(message), name)


def _without_token(text: str) -> str:
    """Hide the token, which a server may quote, and which may be saved in a file."""
    return text.replace(token, "***") if (token := get_token()) else text
