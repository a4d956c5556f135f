from pathlib import Path

import pytest

from anima_core.families.anima.tokenizers import find_tokenizers

from .kit import TOKENS


@pytest.fixture(scope="module")
def tokenizers(tokenizer_folders):
    return find_tokenizers(Path("qwen3.safetensors"), {}, 151936, tokenizer_folders, {})


@pytest.mark.parametrize("reading", ["prompt", "literal"])
@pytest.mark.parametrize("row", TOKENS, ids=range(len(TOKENS)))
def test_ids_and_weights(tokenizers, row, reading):
    got, want = tokenizers(row["text"], literal=reading == "literal"), row[reading]
    assert (got.qwen3, got.t5) == (want["qwen3"], want["t5"])
    assert got.t5_weights == pytest.approx(want["t5_weights"])
