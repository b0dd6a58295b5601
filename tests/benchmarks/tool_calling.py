"""recipes/tools.yaml, from its rows to the calls that llama-server parses from its GGUF file.

python -m tests.benchmarks.tool_calling
"""

import json
import tempfile
from pathlib import Path

from tests.benchmarks.memory import entrenar
from tests.support.checkout import ROOT
from tests.support.llama_server import serving


def main(run):
    summary = entrenar("train", ROOT / "recipes/tools.yaml", "-o", run)
    print("baseline", summary["baseline"], "gates", summary["gates"], flush=True)
    entrenar("eval", run, "-o", held_out := run / "rows.json")
    rows, parsed, right = json.loads(held_out.read_text()), 0, 0
    with serving(run / "model-q8_0.gguf", context=1024) as post:
        for row in rows:
            question, answer, *_ = row["messages"]
            request = {"messages": [question], "tools": row["tools"], "temperature": 0}
            message = post("v1/chat/completions", max_tokens=64, **request)["choices"][0]["message"]
            calls = [call["function"] for call in message.get("tool_calls", [])]
            calls = [call | {"arguments": json.loads(call["arguments"])} for call in calls]
            parsed += bool(calls)
            right += calls == [call["function"] for call in answer["tool_calls"]]
    print(
        f"of {len(rows)} held-out rows, llama-server parses calls for {parsed}; {right} are right"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name, "run"))
