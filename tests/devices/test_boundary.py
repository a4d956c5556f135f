import re

from ..helpers import ROOT

ASKS_A_BACK_END = re.compile(r"torch\.(cuda|xpu|mps|backends\.(cuda|cudnn))\b|\.is_cuda\b|pin_memory|type == \"cuda\"")


def test_only_the_devices_package_asks_a_back_end():
    sources = [path for package in ("anima_core", "nodes") for path in (ROOT / package).rglob("*.py")]
    asking = {path.parent for path in sources if ASKS_A_BACK_END.search(path.read_text(encoding="utf-8"))}
    assert asking == {ROOT / "anima_core/runtime/devices"}
