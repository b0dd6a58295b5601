"""entrenar cache."""

from engine.cache import cache_bytes, cache_root, clear_cache
from entrenar_cli.terminal import Terminal, size


def run(clear: bool, terminal: Terminal) -> None:
    if clear:
        clear_cache()
    path, nbytes = cache_root(), cache_bytes()
    terminal.result({"path": str(path), "bytes": nbytes}, f"{path} holds {size(nbytes)}")
