import pytest
import sentencepiece
from transformers import SiglipTokenizer

from tern.backbones.tokenizer import Tokenizer


def test_a_tokenizer_that_cannot_be_saved_is_an_os_error(text_model, tmp_path):
    (tmp_path / "tokenizer.json").mkdir()
    with pytest.raises(OSError, match="Cannot write the tokenizer"):
        Tokenizer(str(text_model), 16).save(tmp_path)


@pytest.fixture(scope="module")
def without_offsets(tmp_path_factory):
    """SigLIP 1's tokenizer, with a token for each letter and space."""
    folder = tmp_path_factory.mktemp("siglip1")
    sentences = iter(["a red dog <unk> cat", "< u n k >"])
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=sentences, model_prefix=folder / "letters", model_type="char", minloglevel=2
    )
    SiglipTokenizer(str(folder / "letters.model")).save_pretrained(folder)
    return Tokenizer(str(folder), 64, lower_case=True)


def test_words_are_found_without_offsets(without_offsets):
    text = "A  Red, ! dog"
    pieces = len(without_offsets([text]).values) - 1
    words, lengths = without_offsets.words(text, pieces)
    assert (words, lengths.tolist()) == (["A", "Red,", "dog"], [pieces - 8, 4, 4])
    words, lengths = without_offsets.words(text, pieces - 5)
    assert (words, lengths.tolist()) == (["A", "Red,"], [pieces - 8, 3])
