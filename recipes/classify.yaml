# Teaches a model to sort spoken requests into seven intents:
#   "Let some sun into the kitchen."  ->  blinds open
# The rows are model-written and model-labelled, from the requests of smart-home.yaml.

model: HuggingFaceTB/SmolLM2-135M-Instruct

task: classify

data:
  train: intents.jsonl
  val: 0.25

optimizer:
  lr: 1e-3

training:
  epochs: 4
