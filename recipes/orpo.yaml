# Teaches a model to prefer the right smart-home command to a wrong one or to chatter, with ORPO:
#   "Make the attic dark."  ->  {"room": "attic", "lights": "off"}, and not "Sure, I'd be happy to..."
# The rows are model-written: those of smart-home.yaml, each with a worse answer beside it.

model: HuggingFaceTB/SmolLM2-135M-Instruct

task: orpo

data:
  train: commands-pairs.jsonl
  val: 0.25

optimizer:
  lr: 1e-3

training:
  epochs: 2
