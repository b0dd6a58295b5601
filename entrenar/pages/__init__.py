"""The HTML pages, each of which is self-contained and has no scripts."""

from pathlib import Path
from typing import Any

import jinja2

from engine.formats.files import write_text
from entrenar.pages import charts
from entrenar.text import duration, figure, plain, size


def _without_control_codes(value: Any) -> Any:
    """Escape a text's control characters. What a macro has rendered is markup, and stays."""
    return plain(value) if isinstance(value, str) and not hasattr(value, "__html__") else value


def write_page(path: Path, template: str, /, **values: Any) -> None:
    """Render one of this package's templates, in which every value is escaped, to a file."""
    pages = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        finalize=_without_control_codes,
    )
    pages.filters |= {"figure": figure, "size": size, "duration": duration}
    pages.globals["plot"] = charts
    text = pages.get_template(template).render(**values)
    write_text(path, text.encode(errors="backslashreplace").decode())  # half a surrogate pair
