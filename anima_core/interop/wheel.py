"""Packing this very copy of the library as a wheel. It needs no build tool, since ComfyUI's Python may have none."""

from __future__ import annotations

import base64
import hashlib
import zipfile
from importlib import metadata
from pathlib import Path

from .. import __version__
from ..base.errors import AnimaError
from ..base.files import atomic
from ..base.hashing import key_of
from ..base.toml_file import read_toml

_DISTRIBUTION = "anima-nodes"
_PACKAGE = Path(__file__).parents[1]


def _requirements() -> list[str]:
    """From the checkout that holds the library, or else from its installed metadata."""
    if (file := _PACKAGE.with_name("pyproject.toml")).is_file():
        project = read_toml(file, lambda note: None).get("project", {})
        if project.get("name") == _DISTRIBUTION:
            return list(project["dependencies"])
    try:
        return [line for line in metadata.requires(_DISTRIBUTION) or () if "extra ==" not in line]
    except metadata.PackageNotFoundError:
        raise AnimaError(f"{file} is missing, and it lists the packages to install. Reinstall Anima Nodes.") from None


def _record_line(name: str, data: bytes) -> str:
    digest = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()
    return f"{name},sha256={digest},{len(data)}\n"


def write_wheel(folder: Path) -> Path:
    """Its version ends in a hash of the files, so that pip never takes another copy for this one."""
    found = {f"anima_core/{path.relative_to(_PACKAGE).as_posix()}": path for path in sorted(_PACKAGE.rglob("*"))}
    files = {
        name: path.read_bytes()
        for name, path in found.items()
        if path.is_file() and "/__pycache__/" not in name and "/." not in name
    }
    version = f"{__version__}+g{key_of([_record_line(*pair) for pair in files.items()])[:10]}"
    stem = f"{_DISTRIBUTION.replace('-', '_')}-{version}"
    about = ["Metadata-Version: 2.1", f"Name: {_DISTRIBUTION}", f"Version: {version}", "Requires-Python: >=3.10"]
    texts = {
        "METADATA": [*about, *(f"Requires-Dist: {line}" for line in _requirements())],
        "WHEEL": ["Wheel-Version: 1.0", f"Generator: {_DISTRIBUTION}", "Root-Is-Purelib: true", "Tag: py3-none-any"],
        "entry_points.txt": ["[console_scripts]", "anima = anima_core.cli:main"],
    }
    files |= {f"{stem}.dist-info/{name}": "\n".join([*lines, ""]).encode() for name, lines in texts.items()}
    record = f"{stem}.dist-info/RECORD"
    files[record] = "".join([*(_record_line(*pair) for pair in files.items()), f"{record},,\n"]).encode()
    with (
        atomic(path := folder / f"{stem}-py3-none-any.whl", overwrite=False) as file,
        zipfile.ZipFile(file, "w") as wheel,
    ):
        for name, data in files.items():
            wheel.writestr(name, data, zipfile.ZIP_DEFLATED if name.endswith(".py") else zipfile.ZIP_STORED)
    return path
