"""The base model's licence and its attribution notice, which go with a shared LoRA."""

from __future__ import annotations

import re
from pathlib import Path
from typing import NamedTuple

from ...base.messages import say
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
    paste = say(
        "paste the Attribution Notice that the licence prescribes at the top of {notice_file}", notice_file=NOTICE_FILE
    )
    if not text:
        return Licensing(
            files,
            notice,
            say(
                "{title}'s licence could not be fetched, and must go with the LoRA. Before you share it, "
                "publish again when you are online. Or add {license_file} from {license_link}, and {paste}.",
                title=base.title,
                license_file=base.license_file,
                license_link=base.license_link,
                paste=paste,
            ),
        )
    files[base.license_file] = text
    return Licensing(
        files,
        notice,
        ""
        if quoted
        else say("Before you share it, read {license_file}, and {paste}.", license_file=base.license_file, paste=paste),
    )
