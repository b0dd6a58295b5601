# Trains a reward model that scores the right smart-home command above a wrong one or chatter.
# The result can then be named among GRPO's rewards. The rows are model-written: those of dpo.yaml.

model: HuggingFaceTB/SmolLM2-135M-Instruct

task: reward

data:
  train: commands-pairs.jsonl
  val: 0.25

training:
  epochs: 2
