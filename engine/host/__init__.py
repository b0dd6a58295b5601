"""What differs between Linux and macOS: cores, memory, files, processes and the cache folder."""

import sys

if sys.platform == "win32":
    raise ImportError("entrenar does not run on Windows itself; use it within WSL (wsl --install)")
