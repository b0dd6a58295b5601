# Teaches an embedding model to put a spoken request nearest to the name of its intent:
#   "Let some sun into the kitchen."  ~  "blinds open"
# The rows are model-written and model-labelled.

model: sentence-transformers/all-MiniLM-L6-v2

task: embed

data:
  train: intents.jsonl
  val: 0.25
  columns: {anchor: text, positive: label}

training:
  epochs: 4
