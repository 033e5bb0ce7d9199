# The best DP-SGD settings at epsilon 8, chosen on validation data. It needs a W&B account.
program: fl_lightning
project: fl-lightning
method: bayes
run_cap: 30
metric: {name: global/accuracy, goal: maximize}
parameters:
  client.lr: {distribution: log_uniform_values, min: 0.05, max: 4.0}
  client.batch_size: {values: [64, 128, 256, 512]}
  callbacks.dp_sgd.clip: {distribution: log_uniform_values, min: 0.1, max: 10.0}
command:
  - ${env}
  - ${interpreter}
  - -m
  - fl_lightning
  - train
  - --config
  - mnist_dp_sgd
  - data.evaluate_on=validation
  - ${args}
