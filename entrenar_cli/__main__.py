"""The entry point, which refuses Windows before it imports what Windows lacks."""

import json
import sys

NO_WINDOWS = "entrenar does not run on Windows itself; use it within WSL (wsl --install)"


def start() -> None:
    if sys.platform == "win32":
        print(f"error: {NO_WINDOWS}", file=sys.stderr)
        if "--json" in sys.argv:
            print(json.dumps({"error": {"message": NO_WINDOWS, "file": None, "line": None}}))
        sys.exit(2)
    from entrenar_cli.main import main

    main()


if __name__ == "__main__":
    start()
