# Teaches a small encoder to sort spoken requests into seven intents. Compare classify.yaml.
# The rows are model-written and model-labelled.

model: sentence-transformers/all-MiniLM-L6-v2

task: classify

data:
  train: intents.jsonl
  val: 0.25

training:
  epochs: 8
