# Continues a reranker, to score how well an intent's name answers a spoken request.
# The rows are model-written and model-labelled: each request of intents.jsonl with its own intent,
# and with another.

model: cross-encoder/ms-marco-MiniLM-L6-v2

task: {name: regress, loss: bce}

data:
  train: relevance.jsonl
  val: 0.25
