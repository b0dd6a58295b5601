# Teaches a model to give smart-home commands from thumbs up and down, with KTO:
#   "Make the attic dark."  ->  {"room": "attic", "lights": "off"} is good, and "Sure, I'd be happy to..." is bad
# The rows are model-written: one answer of each pair of dpo.yaml, with its vote.

model: HuggingFaceTB/SmolLM2-135M-Instruct

task: kto

data:
  train: commands-votes.jsonl
  val: 0.25

training:
  epochs: 2
