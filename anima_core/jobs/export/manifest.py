"""An exported run's `export.json`: which run it holds, and which model files that needs."""

from __future__ import annotations

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from ...base.errors import AnimaError, amount_of
from ...base.files import write_bytes
from ...base.text_file import read_text

MANIFEST_NAME = "export.json"
PUBLISHED_SOURCE, TOY_SOURCE = "published", "toy"


class ModelFile(BaseModel):
    path: str
    """Where the run file expects it."""
    size: int
    sha256: str
    source: str = ""
    """Where the script gets it. It is empty for a file that the user must bring."""

    def described(self) -> str:
        return f"{self.path} ({amount_of(self.size)})"


class Manifest(BaseModel):
    anima_export: Literal[1] = 1
    name: str
    step: int
    """The step that it resumes from."""
    models: list[ModelFile]

    @property
    def run_file(self) -> str:
        return f"{self.name}.run.toml"

    @property
    def results_name(self) -> str:
        return f"{self.name}-trained.zip"

    def write(self, folder: Path) -> None:
        write_bytes(folder / MANIFEST_NAME, self.model_dump_json(indent=1).encode(), overwrite=False)

    @classmethod
    def read(cls, folder: Path) -> Manifest:
        try:
            return cls.model_validate_json(read_text(folder / MANIFEST_NAME).text)
        except ValidationError:
            raise AnimaError(f"{folder / MANIFEST_NAME} is damaged. Unpack the exported zip again.") from None
