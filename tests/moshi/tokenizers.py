import functools
import io

import sentencepiece

SENTENCES = ["the quick brown fox jumps over the lazy dog", "hello there", "hello world"] * 20


@functools.cache
def tokenizer(size, **options):
    """A SentencePiece model with Kyutai's special tokens."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(SENTENCES),
        model_writer=model,
        model_type="bpe",
        vocab_size=size,
        pad_id=3,
        minloglevel=2,
        num_threads=1,
        **options,
    )
    return model.getvalue()
