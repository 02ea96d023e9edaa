import pytest

from tern.backbones.tokenizer import Tokenizer


def test_a_tokenizer_that_cannot_be_saved_is_an_os_error(text_model, tmp_path):
    (tmp_path / "tokenizer.json").mkdir()
    with pytest.raises(OSError, match="Cannot write the tokenizer"):
        Tokenizer(str(text_model), 16).save(tmp_path)
