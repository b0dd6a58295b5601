"""Tokenizer fixes for chat, so that answers end in a stop token and prompts match training."""

import re
from contextlib import suppress
from itertools import takewhile

from engine.data.chat.template import ChatTemplate
from engine.data.chat.template_edits import with_eos, with_values, without_prompt_suffix
from engine.errors import InputError
from engine.formats.tokenizer import TokenizerFolder

QUESTION, ANSWER = "\ue002", "\ue003"
SAMPLE_CHAT = [{"role": "user", "content": QUESTION}, {"role": "assistant", "content": ANSWER}]
PIECES = re.compile(r"<[^<>]*>|\w+|.", re.DOTALL)  # a prompt is not cut within a tag or a word


def with_stop_token(saved: TokenizerFolder) -> TokenizerFolder:
    """Return the tokenizer, its template adding EOS to answers that no special token ends."""
    eos, endings = saved.special.get("eos_token"), answer_endings(saved)
    if not saved.template or not eos or not endings:
        return saved
    between, ending = endings
    last = _first_special(saved, ending) is None
    earlier = eos not in between if last else _first_special(saved, between) is None
    if not last and not earlier:
        return saved
    return saved.with_template(with_eos(saved.template, eos, earlier=earlier, last=last))


def with_trained_prompt(saved: TokenizerFolder) -> TokenizerFolder:
    """Return the tokenizer, its generation prompt cut to what precedes answers in training.

    For example, DeepSeek-R1's ends in `<think>`, which it leaves out of a finished conversation.
    """
    if not saved.template:
        return saved
    template = ChatTemplate(saved.template.source, saved.special, saved.template.file)
    try:
        prompt = template.render(SAMPLE_CHAT[:1], open_answer=True)
        history = template.render(SAMPLE_CHAT[:1])
        trained, found, _ = template.render(SAMPLE_CHAT).partition(ANSWER)
    except InputError:  # the rows will show whether that matters
        return saved
    pairs = zip(PIECES.findall(prompt), PIECES.findall(trained), strict=False)
    # A space at the end would be a token of its own, where in training it is part of the answer's.
    shared = "".join(x for x, _ in takewhile(lambda x: x[0] == x[1], pairs)).rstrip(" ")
    if not found or shared == prompt:
        return saved
    if history.startswith(shared) and not trained.startswith(prompt):
        asked, seen = (x[len(shared) :].replace(QUESTION, "…") for x in (prompt, trained))
        raise InputError(
            f"the chat template asks for an answer with {asked!r}, but trains it after {seen!r}; "
            "make the two agree in a file, and name that in data.chat_template",
            saved.template.file,
        )
    return saved.with_template(without_prompt_suffix(saved.template, prompt[len(shared) :]))


def with_turn_as_eos(saved: TokenizerFolder) -> TokenizerFolder:
    """Return the tokenizer with its end-of-turn token as eos_token, rendering the same text."""
    eos, end = saved.special.get("eos_token"), end_of_turn(saved)
    if not saved.template or end in (None, eos):
        return saved
    if eos and "eos_token" in saved.template.source:
        saved = saved.with_template(with_values(saved.template, {"eos_token": eos}))
    return saved.with_special(eos_token=str(end))


def end_of_turn(saved: TokenizerFolder) -> str | None:
    """Return the special token with which the template ends a conversation's last answer."""
    endings = answer_endings(saved)
    return _first_special(saved, endings[1]) if endings else None


def answer_endings(saved: TokenizerFolder) -> tuple[str, str] | None:
    """Return what the template writes from an answer to the next question, and after the last."""
    if saved.template:
        template = ChatTemplate(saved.template.source, saved.special, saved.template.file)
        with suppress(InputError):
            if len(parts := template.render(SAMPLE_CHAT * 2).split(ANSWER)) == 3:
                return parts[1].partition(QUESTION)[0], parts[2]
    return None


def _first_special(saved: TokenizerFolder, text: str) -> str | None:
    special = [x.content for x in saved.added_tokens if x.special]
    present = [x for x in (*special, saved.special.get("eos_token")) if x and x in text]
    return min(present, key=lambda x: (text.index(x), -len(x)), default=None)
