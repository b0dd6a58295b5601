# Teaches a model to prefer the right smart-home command to its opposite, with DPO:
#   "Make the attic dark."  ->  {"room": "attic", "lights": "off"}, and not "on"
# The rows are model-written: those of smart-home.yaml, each with a wrong command beside it.

model: HuggingFaceTB/SmolLM2-135M-Instruct

task: dpo

data:
  train: commands-pairs.jsonl
  val: 0.25

optimizer:
  lr: 3e-4

training:
  epochs: 3
