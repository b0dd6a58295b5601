# Tool calling: requests about a house become calls of the two tools in home-tools.json.
# The 80 rows are model-written, from nine sentence patterns.
model: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  train: home-tools.jsonl
  val: 16
  chat_template: chatml  # the model's own has no tools

training:
  epochs: 3

eval:
  metrics: [tool_call_match]
  max_new_tokens: 64

export: [q8_0]

gates:
  tool_call_match: {better_than: baseline, by: 0.5}
  q8_0.same_answers: {min: 0.9}
