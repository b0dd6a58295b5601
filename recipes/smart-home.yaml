# Teaches a small chat model to turn a spoken request into a command for a smart home:
#   "Make it 21 degrees in the office."  ->  {"room": "office", "heating": 21}
# The rows are model-written: twenty sentence patterns, filled with rooms and temperatures.

model: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  train: smart-home-train.jsonl
  val: smart-home-val.jsonl

lora:
  rank: 16

optimizer:
  lr: 1e-3

training:
  batch_size: 4
