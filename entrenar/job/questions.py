"""The validation rows as prompts to answer: each up to its last trained tokens."""

from contextlib import suppress

from engine.data.dataset import Dataset
from engine.data.examples import Example
from engine.data.tokenization.example_tokenizer import ExampleTokenizer, Question
from engine.errors import InputError
from engine.train.exact_match import extracted
from entrenar.data.messages import locations
from entrenar.recipe.schema import Recipe

SAMPLES = 4  # answers in the report


def eval_prompts(val: Dataset, tokenizer: ExampleTokenizer, recipe: Recipe) -> list[Question]:
    """Return the prompts for exact match or else, if the rows allow it, a few for the report."""
    has_texts = bool(val.total("formats").keys() & {"text", "input_ids"})

    def question(example: Example) -> Question:
        example, row = example.sequences[0], f"the row in {locations([example])}"
        if not example.trained_count:
            prompt, answer = example.ids.tolist(), example.metadata["answer"]
        elif (span := example.last_answer).start == 1 and has_texts:
            raise InputError(f"exact_match needs a prompt and an answer, and {row} is one text")
        elif recipe.data.overlong == "truncate" and span.stop == recipe.data.max_length:
            raise InputError(f"exact_match needs whole answers, and {row} fills data.max_length")
        else:
            prompt = example.ids[: span.start].tolist()
            answer = tokenizer.continuation(prompt, example.ids[span].tolist())
        if recipe.asks_exact_match and answer is None:
            raise InputError(f"exact_match needs answers, and {row} has none")
        if extracted(answer or "", recipe.eval.extract) is None:
            raise InputError(f"eval.extract finds nothing in the answer of {row}")
        return Question(prompt, answer)

    if recipe.asks_exact_match and recipe.data.train_on == "all":
        raise InputError("exact_match needs answers, which data.train_on: all does not tell apart")
    if recipe.asks_exact_match:
        return list(map(question, val.examples[: recipe.eval.limit]))
    with suppress(InputError):
        return [] if recipe.data.train_on == "all" else list(map(question, val.examples[:SAMPLES]))
    return []
