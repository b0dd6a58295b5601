"""The validation rows as prompts to answer: each up to its last trained tokens."""

from engine.data.dataset import Dataset
from engine.data.examples import Example
from engine.data.tokenization.example_tokenizer import ExampleTokenizer, Question
from engine.errors import InputError
from engine.train.exact_match import extracted
from entrenar.data.messages import places
from entrenar.recipe.schema import Recipe

SAMPLES = 4  # answers in the report


def ask(val: Dataset, tokenizer: ExampleTokenizer, recipe: Recipe) -> list[Question]:
    """All that exact match is measured on. Without that, a few for the report, if there are any."""
    try:
        count = recipe.eval.limit if recipe.asks_exact_match else SAMPLES
        return _questions(val, tokenizer, recipe, count)
    except InputError:
        if recipe.asks_exact_match:
            raise
        return []


def _questions(
    val: Dataset, tokenizer: ExampleTokenizer, recipe: Recipe, count: int | None
) -> list[Question]:
    if recipe.data.train_on == "all":
        raise InputError("exact_match needs answers, which data.train_on: all does not tell apart")
    has_texts = bool(val.total("formats").keys() & {"text", "input_ids"})

    def question(example: Example) -> Question:
        example, row = example.sequences[0], f"the row in {places([example])}"
        prompt, answer = (
            from_example(example, row) if example.trained_count else from_prompt(example)
        )
        if recipe.asks_exact_match and answer is None:
            raise InputError(f"exact_match needs answers, and {row} has none")
        if extracted(answer or "", recipe.eval.extract) is None:
            raise InputError(f"eval.extract finds nothing in the answer of {row}")
        return Question(prompt, answer)

    def from_prompt(example: Example) -> Question:
        return Question(example.ids.tolist(), example.metadata["answer"])

    def from_example(example: Example, row: str) -> Question:
        span = example.last_answer
        if span.start == 1 and has_texts:
            raise InputError(f"exact_match needs a prompt and an answer, and {row} is one text")
        if recipe.data.overlong == "truncate" and span.stop == recipe.data.max_length:
            raise InputError(f"exact_match needs whole answers, and {row} fills data.max_length")
        prompt = example.ids[: span.start].tolist()
        return Question(prompt, tokenizer.continuation(prompt, example.ids[span].tolist()))

    return list(map(question, val.examples[:count]))
