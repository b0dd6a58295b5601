"""llama.cpp's server, started on a file to see its prompts and its answers."""

import json
import socket
import subprocess
import time
import urllib.request
from contextlib import contextmanager, suppress
from urllib.error import URLError

from tests.support import peers


@contextmanager
def serving(model, context=256):
    """Yields a function that posts to one of the server's routes."""
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        port = unused.getsockname()[1]
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def post(route, **request):
        url = f"http://127.0.0.1:{port}/{route}"
        with direct.open(url, json.dumps(request).encode(), 120) as reply:
            return json.load(reply)

    options = [
        "--host",
        "127.0.0.1",
        "--port",
        port,
        "--jinja",
        "--no-warmup",
        "-t",
        1,
        "-c",
        context,
    ]
    command = [peers.need("llama-server"), "-m", model, *options]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(list(map(str, command)), **quiet) as server:
        try:
            while True:
                assert server.poll() is None, "llama-server could not load the file"
                with suppress(URLError, ConnectionError):
                    post("tokenize", content="")
                    break
                time.sleep(0.02)
            yield post
        finally:
            server.kill()


def prompt_ids(post, messages, **request):
    prompt = post("apply-template", messages=messages, **request)["prompt"]
    return post("tokenize", content=prompt, add_special=True)["tokens"]
