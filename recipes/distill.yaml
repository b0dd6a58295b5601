# Distills a larger model's way of naming rooms into a small one, on the small one's own answers:
#   'Name the room in this request: "Make the attic dark."'  ->  Attic
# The rows are model-written: those of grpo.yaml. Only their prompts are used.

model: HuggingFaceTB/SmolLM2-135M-Instruct

task:
  name: distill
  teacher: HuggingFaceTB/SmolLM2-360M-Instruct  # or a run of yours
  max_new_tokens: 16

data:
  train: rooms.jsonl
  val: 0.25
  system: Answer with one word in lower case.
