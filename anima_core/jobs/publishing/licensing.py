"""The base model's licence and its attribution notice, which go with a shared LoRA."""

from __future__ import annotations

import re
from pathlib import Path
from typing import NamedTuple

from ...families.model_card import ModelCard

NOTICE_FILE = "NOTICE.txt"
_ATTRIBUTION = re.compile(r'Attribution Notice\W{0,8}:[\s>*_]*[“"]([^“”"]+)[”"]')
"""The licence names the notice, and then quotes it."""


class Licensing(NamedTuple):
    files: dict[str, bytes]
    notice: str = ""
    still_to_add: str = ""
    """What the author must do before sharing, if the files are incomplete."""


def _license_text(base: ModelCard) -> bytes:
    """The hub's library keeps a copy, which it takes when it is offline. Without one this is empty."""
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(base.repository, base.license_file)).read_bytes()
    except Exception:  # the hub's HTTP library, and so its exceptions, differ between versions
        return b""


def licensing_of(base: ModelCard) -> Licensing:
    if not base.license_file:
        return Licensing({})
    text = _license_text(base)
    quoted = _ATTRIBUTION.search(text.decode(errors="replace"))
    attribution = [line.strip("> ") for line in quoted[1].splitlines()] if quoted else []
    notice = "\n\n".join(filter(None, [*attribution, base.derivative_notice]))
    files = {NOTICE_FILE: f"{notice}\n".encode()}
    paste = f"paste the Attribution Notice that the licence prescribes at the top of {NOTICE_FILE}"
    if not text:
        return Licensing(
            files,
            notice,
            f"{base.title}'s licence could not be fetched, and must go with the LoRA. Before you share it, publish "
            f"again when you are online. Or add {base.license_file} from {base.license_link}, and {paste}.",
        )
    files[base.license_file] = text
    return Licensing(files, notice, "" if quoted else f"Before you share it, read {base.license_file}, and {paste}.")
