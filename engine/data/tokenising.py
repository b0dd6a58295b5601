"""The cache of tokenised sources, each kept for as long as nothing that affects it changes."""

import hashlib
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import jinja2
import tokenizers

from engine.data.encoding import Encoder
from engine.data.problems import Problems
from engine.data.records import suffix_of
from engine.data.source_reader import BadRowsError, LengthLimit, Report, SourceReader
from engine.data.sources import Source
from engine.data.store import Store, write_store
from engine.host.cache import cache_folder


class TokenCache:
    """The stores of any number of sources, for one tokenizer and one limit on length."""

    def __init__(self, encoder: Encoder, limit: LengthLimit):
        self.encoder, self.limit, folder = encoder, limit, Path(__file__).parent
        code = sorted([*folder.glob("*.py"), folder.parent / "formats/text.py"])
        versions = [tokenizers.__version__, jinja2.__version__]
        self._key = _digest(
            encoder.identity(), limit, versions, [x.read_text("utf-8") for x in code]
        )

    def store(self, source: Source, problems: Problems, report: Report) -> Store | None:
        """Return a source's store; or None if it has bad rows, which are then among `problems`."""
        files = [(file.sha256, suffix_of(Path(file.name))) for file in source.files]
        keys = [source.format, source.system, source.limit, source.sample, source.encoding]
        key = _digest(self._key, files, dict(source.columns), source.wanted.name, keys)
        path, names = cache_folder("data") / key, [x.name for x in source.files]
        with suppress(OSError):
            try:
                return Store(path, names)
            except ValueError:  # it may be a link into a read-only cache
                path.unlink()
        try:
            reader = SourceReader(source, self.encoder, self.limit, problems)
            write_store(path, reader.entries(report), reader.notes)
            return Store(path, names)
        except BadRowsError:
            return None
        except FileNotFoundError as error:
            if error.filename not in (str(path), str(path.resolve())):
                raise
        return self.store(source, problems, report)  # the cache was deleted meanwhile


def _digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()
