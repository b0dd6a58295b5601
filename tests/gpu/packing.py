"""Gathers into .kit/ the packages and small files that an offline GPU host lacks."""

import os
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
import tomllib
import zipfile
from pathlib import Path

from huggingface_hub import snapshot_download

from tests.gpu import kit

LIMIT = 64 << 20
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODEL_FILES = ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"]

# A bare name takes its version from pyproject.toml and constraints.txt, if they have one.
PACKAGES = {
    kit.SITE: [
        *("cuda-pathfinder", "nvidia-cudnn-frontend", "nvmath-python", "mpi4py", "mpich"),
        *("backports-zstd", "filelock", "gguf", "ml-dtypes", "rich", "typer", "typing-extensions"),
        *("pydantic", "pydantic-core", "annotated-types", "typing-inspection"),
        "sacrebleu",  # only to meet the requirement; no stage imports it
        *("bitsandbytes", "peft", "dill==0.4.0", "multiprocess==0.70.16"),
    ],
    kit.FOR_TESTS: [
        # The host's transformers is no yardstick: it leaves out Gemma 2's cap on attention scores.
        *("transformers", "huggingface-hub", "httpx2", "httpcore2", "truststore"),
        *("kernels>=0.19.1,<0.20", "tomlkit"),
        *("trl", "datasets>=4.7,<5", "mergekit", "immutables"),
        *("jsonschema", "jsonschema-specifications", "referencing", "rpds-py"),
        *("wgpu", "rendercanvas", "cffi", "pycparser"),  # so that every module is collected
    ],
    kit.FOR_UNSLOTH: [
        *("unsloth==2026.10.9", "unsloth-zoo==2026.10.9", "trl==1.15.0", "datasets==4.3.0"),
        *("cut-cross-entropy", "json5", "msgspec", "nest-asyncio", "structlog"),
        *("tyro", "docstring-parser", "typeguard"),
    ],
}
UNUSED = [
    r"(engine|entrenar|entrenar_cli)/",  # the checkout's code is what runs
    r"bitsandbytes/libbitsandbytes_(?!cpu|cuda130)",
    r"studio/",  # Unsloth's web application
    r"mpich-.*/libmpi_abi",
]


def pip(command, *arguments):
    options = ["--quiet", "--quiet", "--no-deps"]
    subprocess.run([sys.executable, "-m", "pip", command, *options, *arguments], check=True)


def as_declared(names):
    project = tomllib.loads((kit.CHECKOUT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    declared = [*project["dependencies"], *extras["cuda13"], *extras["mpi"], *extras["dev"]]
    by_name = {re.match(r"[\w-]+", requirement)[0]: requirement for requirement in declared}
    return [by_name.get(name, name) for name in names]


def download(requirements, folder):
    platforms = [f"--platform=manylinux_2_{minor}_x86_64" for minor in range(17, 35)]
    target = [f"--python-version={kit.PYTHON}", "--platform=manylinux2014_x86_64", *platforms]
    pins = f"--constraint={kit.CHECKOUT / 'constraints.txt'}"
    pip("download", "--only-binary=:all:", *target, pins, f"--dest={folder}", *requirements)


def unpack(wheel, prefix, site):
    """A wheel's data, such as MPI's programs, goes under `prefix`, and its modules in `site`."""
    with zipfile.ZipFile(wheel) as archive:
        for member in archive.infolist():
            if member.is_dir() or re.match("|".join(UNUSED), member.filename):
                continue
            data = re.fullmatch(r"[^/]+\.data/data/(.+)", member.filename)
            path = prefix / data[1] if data else prefix / site / member.filename
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(archive.read(member))
            path.chmod(0o755 if member.external_attr >> 16 & 0o100 else 0o644)


def pack_packages(scratch):
    prefix, wheels = scratch / "prefix", scratch / "wheels"
    pip("wheel", f"--wheel-dir={wheels / kit.SITE}", kit.CHECKOUT)  # for entrenar's metadata
    for site, names in PACKAGES.items():
        download(as_declared(names), wheels / site)
        for wheel in (wheels / site).iterdir():
            unpack(wheel, prefix, site)
    with tarfile.open(kit.ARCHIVE, "w:gz", compresslevel=6) as archive:
        archive.add(prefix, ".")


def pack_model():
    snapshot_download(MODEL, allow_patterns=MODEL_FILES, local_dir=kit.SMOLLM2)
    shutil.rmtree(kit.SMOLLM2 / ".cache")


def checkout_files():
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    names = subprocess.check_output(listing, cwd=kit.CHECKOUT).split(b"\0")
    return [kit.CHECKOUT / os.fsdecode(name) for name in names]


def size(paths):
    return sum(path.stat().st_size for path in paths if path.is_file())


def main():
    shutil.rmtree(kit.KIT, ignore_errors=True)
    kit.KIT.mkdir()
    pack_model()
    with tempfile.TemporaryDirectory() as scratch:
        pack_packages(Path(scratch))
    packed, checkout = size(kit.KIT.rglob("*")), size(checkout_files())
    print(f"{kit.KIT} takes {packed / 2**20:.1f} MiB, and the checkout {checkout / 2**20:.1f} MiB")
    if packed + checkout >= LIMIT:
        sys.exit(f"together they must stay under {LIMIT >> 20} MiB")


if __name__ == "__main__":
    main()
