# What record-level DP costs in accuracy, and what a malicious server still gets.
program: fl_lightning
project: fl-lightning
method: grid
metric: {name: global/accuracy, goal: maximize}
parameters:
  callbacks.dp_sgd.target_epsilon: {values: [1, 2, 4, 8, 32, 1000]}
command:
  - ${env}
  - ${interpreter}
  - -m
  - fl_lightning
  - train
  - --config
  - quickstart
  - callbacks.quantization=null
  - callbacks.eavesdropper=null
  - data.samples_per_client=null
  - ${args}
