# Teaches a model to read a lamp's brightness, from 0 to 1, out of a request:
#   "Just a faint glow in the nursery."  ->  0.2
# The rows are model-written and model-labelled: twelve sentence patterns, filled with rooms.

model: HuggingFaceTB/SmolLM2-135M-Instruct

task: regress

data:
  train: brightness.jsonl
  val: 0.25

optimizer:
  lr: 3e-4

training:
  epochs: 6
