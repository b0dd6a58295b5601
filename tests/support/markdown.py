"""Rendering Markdown with GitHub's tables, by markdown-it."""

from xml.etree import ElementTree

from markdown_it import MarkdownIt


def rendered(path):
    html = MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(path.read_text())
    return ElementTree.fromstring(f"<body>{html}</body>")


def tables(page):
    """The text of each cell of each table, from the headings on."""
    return [
        [["".join(cell.itertext()) for cell in row] for row in table.iter("tr")]
        for table in page.iter("table")
    ]
