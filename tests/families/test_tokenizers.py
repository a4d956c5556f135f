"""Where tokenizers come from. The ids that the real ones give are in the conformance tests."""

import pytest

from anima_core.base.errors import AnimaError
from anima_core.demo import miniature
from anima_core.families.anima.text_encoder import Qwen3Encoder
from anima_core.families.anima.tokenizers import find_tokenizers


def test_the_miniature_uses_its_own_whatever_the_host_offers(encoder, tokenizer_folders):
    assert Qwen3Encoder.load(miniature.TEXT_ENCODER, fallbacks=tokenizer_folders).identity == encoder.identity


def test_a_real_encoder_ignores_loose_files_beside_it(encoder, tokenizer_folders, tmp_path):
    encoder.tokenizers.qwen3.save(str(tmp_path / "tokenizer.json"))
    tokenizers = find_tokenizers(tmp_path / "qwen3.safetensors", {}, 151936, {}, tokenizer_folders)
    assert tokenizers("", literal=True)[:2] == ([151643], [1])


def test_a_hugging_face_folder_brings_its_own(encoder, tokenizer_folders, tmp_path):
    own = encoder.tokenizers.qwen3
    own.save(str(tmp_path / "tokenizer.json"))
    assert find_tokenizers(tmp_path, {}, own.get_vocab_size(), {}, tokenizer_folders).qwen3.to_str() == own.to_str()


def test_a_named_folder_must_hold_a_tokenizer_that_fits(encoder, tmp_path):
    with pytest.raises(AnimaError, match="not a qwen3 tokenizer's folder"):
        find_tokenizers(tmp_path / "qwen3.safetensors", {}, 151936, {"qwen3": tmp_path}, {})
    encoder.tokenizers.qwen3.save(str(tmp_path / "tokenizer.json"))
    with pytest.raises(AnimaError, match="embedding table of 151936"):
        find_tokenizers(tmp_path / "qwen3.safetensors", {}, 151936, {"qwen3": tmp_path}, {})
