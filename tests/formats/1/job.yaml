# run/ holds this job, stopped after step 3. Uninterrupted, it ends in expected.safetensors.
model: model
data: {train: train.jsonl, val: val.jsonl}
lora: {rank: 2, dropout: 0.1, target_modules: [q_proj, down_proj]}
optimizer: {lr: 0.01}
training: {batch_size: 2, epochs: 3, eval_every: 2, patience: 5, keep: 1}
device: cpu
