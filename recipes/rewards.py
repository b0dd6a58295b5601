"""Reward functions for grpo.yaml. Each list has an item for every sampled answer."""


def names_the_room(completions: list[str], completion: list[str]) -> list[float]:
    """`completion` is the rows' field of that name: the right room."""
    return [
        float(room in answer.lower()) for answer, room in zip(completions, completion, strict=True)
    ]


def brevity(completion_ids: list[list[int]]) -> list[float]:
    return [-len(ids) / 16 for ids in completion_ids]
