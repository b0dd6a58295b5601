"""Small tokenizers of each kind that models come with."""

import io

import sentencepiece
import transformers
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, trainers
from tokenizers import pre_tokenizers as splitting
from transformers.convert_slow_tokenizer import TikTokenConverter

from engine.formats.gguf.pre_tokenizers import PRE_TOKENIZERS
from tests.support.models import CHATML

TEXT = (
    "Crème brûlée isn't naïve: I'LL pay 1234567.89 € for São Paulo's café!\n"
    "def parseHTTPHeader(x):\n\tif x >= 42:\n        return path/to/file.py  # TODO\r\n\n"
    "你好，世界。日本語のテキスト 한국어 🙂👩‍👩‍👧 ok  \n"  # noqa: RUF001
)
CORPUS = [TEXT[start:] for start in range(0, 60, 7)] + ["user", "assistant"]
SPECIALS = ["<s>", "<|im_start|>", "<|im_end|>"]


def _split(pattern):
    return splitting.Sequence(
        [splitting.Split(Regex(pattern), "isolated"), splitting.ByteLevel(False, use_regex=False)]
    )


def _pre_tokenizer(name):
    """With the patterns that transformers has for these models."""
    match name:
        case "gpt-2":
            return splitting.ByteLevel(add_prefix_space=False)
        case "smollm":
            return splitting.Sequence([splitting.Digits(True), splitting.ByteLevel(False)])
        case "llama-bpe" | "dbrx":
            return _split(TikTokenConverter().pattern)
        case "qwen2":
            return transformers.Qwen2Tokenizer().backend_tokenizer.pre_tokenizer
        case "qwen35":
            return transformers.Qwen3_5Tokenizer().backend_tokenizer.pre_tokenizer
    return _split("|".join(PRE_TOKENIZERS[name].steps[0]["pattern"].values()))


def byte_level(folder, name):
    tokenizer = Tokenizer(models.BPE(ignore_merges=name in ("llama-bpe", "tekken")))
    tokenizer.decoder = decoders.ByteLevel()
    # Trained without splitting, so that many merges cross the places where a text is split.
    tokenizer.pre_tokenizer = splitting.ByteLevel(False, use_regex=False)
    alphabet = splitting.ByteLevel.alphabet()
    options = {"special_tokens": SPECIALS, "initial_alphabet": alphabet, "max_token_length": 5}
    tokenizer.train_from_iterator(CORPUS, trainers.BpeTrainer(vocab_size=480, **options))
    tokenizer.pre_tokenizer = _pre_tokenizer(name)
    return _save(folder, tokenizer, add_bos=name == "llama-bpe")


def from_sentencepiece(folder, style):
    """As transformers converts one: in its `legacy` style, or with `metaspace`, or `gemma`'s."""
    proto = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([TEXT[:150].replace("\n", " ")] * 5),
        model_writer=proto,
        model_type="bpe",
        vocab_size=420,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        user_defined_symbols=["▁▁"] * (style == "gemma"),
        minloglevel=2,
    )
    (folder / "tokenizer.model").write_bytes(proto.getvalue())
    for stale in folder.glob("tokenizer*.json"):
        stale.unlink()
    tokenizer = transformers.LlamaTokenizer.from_pretrained(folder, legacy=False).backend_tokenizer
    if style != "metaspace":
        steps = [normalizers.Prepend("▁")] * (style == "legacy") + [normalizers.Replace(" ", "▁")]
        tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.Sequence(steps), None
    if style == "gemma":
        tokenizer.pre_tokenizer = splitting.Split(" ", "merged_with_previous")
        tokenizer.add_tokens([AddedToken(text, normalized=False) for text in ("▁▁", "\n\n")])
    tokenizer.add_special_tokens(SPECIALS)
    return _save(folder, tokenizer, add_bos=True)


def _save(folder, tokenizer, add_bos):
    tokenizer.add_tokens([AddedToken("<think>", normalized=False)])
    wrapped = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="<|im_end|>", add_bos_token=add_bos
    )
    wrapped.chat_template = "{{ bos_token }}" + CHATML
    wrapped.save_pretrained(folder)
    return wrapped
