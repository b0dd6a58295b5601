# Teaches a talkative model to answer in one word, from rewards alone:
#   'Name the room in this request: "Make the attic dark."'  ->  attic
# The rows are model-written, from the requests of smart-home.yaml.

model: HuggingFaceTB/SmolLM2-135M-Instruct

task:
  name: grpo
  max_new_tokens: 16
  # Only a sampled answer can be rewarded. Without this temperature and the system prompt,
  # the model often settles on "the attic" or a whole sentence before it tries one word.
  temperature: 1.2
  rewards:
    - exact_match
    # The model starts with no exact match at all, so these show it the way.
    - rewards.py:names_the_room
    - {name: "rewards.py:brevity", weight: 0.5}

data:
  train: rooms.jsonl
  val: 0.25
  system: Answer with one word in lower case.

optimizer:
  lr: 3e-4

training:
  epochs: 1
  batch_size: 4
