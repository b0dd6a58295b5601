"""The cache of tokenized sources, keyed by everything that affects their tokens."""

import hashlib
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import jinja2
import tokenizers

from engine import data
from engine.data.cache.store import Store, write_store
from engine.data.readers.file_types import suffix_of
from engine.data.row_errors import RowErrors
from engine.data.source_reader import BadRowsError, LengthLimit, Progress, SourceReader
from engine.data.sources import Source
from engine.data.tokenization.example_tokenizer import ExampleTokenizer
from engine.formats import text
from engine.host.cache import cache_folder


class TokenCache:
    """The token stores of any number of sources, for one tokenizer and one length limit."""

    def __init__(self, tokenizer: ExampleTokenizer, limit: LengthLimit):
        self.tokenizer, self.limit = tokenizer, limit
        files = [*sorted(Path(data.__file__).parent.rglob("*.py")), Path(text.__file__)]
        code = [x.read_text("utf-8") for x in files]
        versions = [tokenizers.__version__, jinja2.__version__]
        self._key = _digest(tokenizer.identity(), limit, versions, code)

    def store(self, source: Source, errors: RowErrors, progress: Progress) -> Store | None:
        """Return a source's token store, or None after adding its bad rows to `errors`."""
        files = [(file.sha256, suffix_of(Path(file.name))) for file in source.files]
        keys = [
            source.format,
            source.system,
            source.encoding,
            source.header,
            source.prompt_template,
        ]
        selection = source.slice, source.limit, source.sample, source.numbers
        key = _digest(self._key, files, dict(source.columns), source.kind.name, keys, selection)
        path, names = cache_folder("data") / key, [x.name for x in source.files]
        with suppress(OSError):
            try:
                return Store(path, names)
            except ValueError:  # it may be a link into a read-only cache
                path.unlink()
        try:
            reader = SourceReader(source, self.tokenizer, self.limit, errors)
            write_store(path, reader.entries(progress), reader.notes)
            return Store(path, names)
        except BadRowsError:
            return None
        except FileNotFoundError as error:
            if error.filename not in (str(path), str(path.resolve())):
                raise
        return self.store(source, errors, progress)  # the cache was deleted meanwhile


def _digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()
