"""The kit's layout, and its installation on a host. This needs only the standard library.

The kit becomes a virtual environment that also sees the host's packages, behind its own. So every
process of a stage finds both, whatever its PYTHONPATH, and `mpiexec` lies beside its Python.
"""

import hashlib
import subprocess
import sys
import tarfile
import tempfile
import venv
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]
KIT = CHECKOUT / ".kit"
ARCHIVE, SMOLLM2 = KIT / "packages.tar.gz", KIT / "smollm2"

PYTHON = "3.12"
SITE = f"lib/python{PYTHON}/site-packages"
# Unsloth needs an older transformers and TRL than the tests do. So each has a folder of its own in
# the environment, which its stages put on PYTHONPATH.
FOR_TESTS, FOR_UNSLOTH = "for-tests", "for-unsloth"


class KitError(Exception):
    pass


def installed(rehearsal):
    """The environment's folder. It is made anew for another kit, checkout or Python."""
    if (found := "{}.{}".format(*sys.version_info)) != PYTHON:
        raise KitError(f"the kit is for Python {PYTHON}, not {found}")
    if not ARCHIVE.exists():
        raise KitError(f"{ARCHIVE} is missing; run tests/gpu/pack where there is a network")
    digest = hashlib.sha256(ARCHIVE.read_bytes() + Path(__file__).read_bytes())
    digest.update(f"{CHECKOUT} {sys.executable} {rehearsal}".encode())
    prefix = Path(tempfile.gettempdir(), f"entrenar-kit-{digest.hexdigest()[:12]}")
    if not (finished := prefix / "installed").exists():
        venv.create(prefix, clear=True, symlinks=True)
        with tarfile.open(ARCHIVE) as archive:
            archive.extractall(prefix, filter="data")
        connect(prefix / SITE, rehearsal)
        finished.touch()
    return prefix


def connect(site, rehearsal):
    """Lets the environment import from the checkout, and from the host's packages."""
    hosts = host_sites()
    lines = [str(CHECKOUT), *(f"import site; site.addsitedir({str(x)!r})" for x in hosts)]
    if rehearsal:
        lines.append("import tests.gpu.emulation; tests.gpu.emulation.install()")
    (site / "kit.pth").write_text("\n".join(lines) + "\n")
    # Ours is a namespace package, to which Python would prefer any `tests` that the host has.
    (site / "tests").mkdir()
    (site / "tests/__init__.py").write_text(f"__path__ = [{str(CHECKOUT / 'tests')!r}]\n")
    # cuda-pathfinder looks for NVIDIA's libraries only in the environment's own folder.
    if libraries := next((x / "nvidia" for x in hosts if (x / "nvidia").is_dir()), None):
        (site / "nvidia").symlink_to(libraries)


def host_sites():
    code = "import site; print(site.getusersitepackages(), *site.getsitepackages(), sep='\\n')"
    listed = subprocess.check_output([sys.executable, "-c", code], text=True)
    return [Path(line) for line in listed.splitlines() if Path(line).is_dir()]
