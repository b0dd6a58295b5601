# Written by entrenar train. Training it again repeats the run.
model:
  path: ../model
  revision: main
  quantize: none
  add_tokens: []
task:
  name: sft
data:
  train: ../train.jsonl
  val: ../val.jsonl
  columns: {}
  system: null
  chat_template: null
  chat_template_kwargs: {}
  date: null
  train_on: assistant
  max_length: 32
  overlong: error
  shuffle: true
lora:
  rank: 2
  alpha: 4
  dropout: 0.1
  target_modules:
  - q_proj
  - down_proj
  rslora: false
  dora: false
  lr_ratio: 1.0
  modules_to_save: []
  rank_pattern: {}
  alpha_pattern: {}
  init_from: null
optimizer:
  name: adamw
  lr: 0.01
  betas:
  - 0.9
  - 0.999
  eps: 1.0e-08
  weight_decay: 0.0
  schedule: cosine
  warmup_ratio: 0.03
  warmup_steps: null
  clip: 1.0
training:
  epochs: 3
  max_steps: null
  max_time: 0.001s
  batch_size: 2
  micro_tokens: 640
  seed: 0
  eval_every: 2
  save_every: null
  keep: 1
  patience: 5
  best_metric: eval_loss
  deterministic: false
precision:
  compute: fp32
  weights: fp32
checkpoint_policy: auto
device: cpu
output: .
eval:
  extract: null
  max_new_tokens: 256
  limit: null
export: []
gates: {}
log: []
