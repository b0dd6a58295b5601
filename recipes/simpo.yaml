# Teaches a model to prefer the right smart-home command to a wrong one or to chatter, with SimPO:
#   "Make the attic dark."  ->  {"room": "attic", "lights": "off"}, and not "Sure, I'd be happy to..."
# The rows are model-written: those of smart-home.yaml, each with a worse answer beside it.

model: HuggingFaceTB/SmolLM2-135M-Instruct

task:
  name: simpo
  beta: 2
  gamma: 1

data:
  train: commands-pairs.jsonl
  val: 0.25

optimizer:
  lr: 3e-4

training:
  epochs: 2
