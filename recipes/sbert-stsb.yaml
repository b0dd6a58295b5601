# Sentence-BERT's SBERT-STSb-base (Reimers and Gurevych, 2019, table 2), with its authors' settings.
# Put the stsb-en-*.csv files of github.com/PhilipMay/stsb-multi-mt into recipes/stsb/ first.
model: google-bert/bert-base-uncased
task: {name: embed, loss: cosine, pooling: mean, max_score: 5}
data:
  train: stsb/stsb-en-train.csv
  val: stsb/stsb-en-dev.csv
  test: stsb/stsb-en-test.csv
  header: [text, text_pair, label]
  max_length: 128
  overlong: truncate
lora: false
optimizer: {lr: 2.0e-5, eps: 1.0e-6, weight_decay: 0.01, schedule: linear, warmup_ratio: 0.1}
training: {epochs: 4, batch_size: 16, eval_every: epoch, patience: 4, best_metric: spearman}
