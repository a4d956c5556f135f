#!/usr/bin/env python3
"""Write a checkpoint with a real model's keys and shapes and reproducible made-up values.

    python synth.py layouts/anima_2b.json anima.safetensors

Each tensor depends on its key and shape alone, so the file is the same on every machine,
and the results in expected/ hold for it. Such a model draws noise: it checks arithmetic.
"""

from __future__ import annotations

import json
import math
import sys
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file


def tensor(key: str, shape: Sequence[int]) -> torch.Tensor:
    """Return the bf16 value of one parameter."""
    count = math.prod(shape)
    bits = np.random.PCG64(zlib.crc32(key.encode())).random_raw((count + 3) // 4)
    unit = torch.from_numpy(bits.view("<i2")[:count].astype(np.float32) / 32768).reshape(shape)
    if key.endswith("bias"):
        value = 0.05 * unit
    elif math.prod(shape[1:]) == 1:  # a norm's gain
        value = 1 + 0.25 * unit
    else:
        value = unit * math.sqrt(3 / math.prod(shape[1:]))
    return value.to(torch.bfloat16)


def state_dict(layout: str | Path) -> dict[str, torch.Tensor]:
    """Return every tensor that a layout file names. A number in place of a shape is a scalar."""
    entries = json.loads(Path(layout).read_text(encoding="utf-8"))
    return {
        key: tensor(key, spec) if isinstance(spec, list) else torch.tensor(float(spec)) for key, spec in entries.items()
    }


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    save_file(state_dict(sys.argv[1]), sys.argv[2], metadata={"format": "pt"})
