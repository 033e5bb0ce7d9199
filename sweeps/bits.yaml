# How much of a model an eavesdropper gets at each word length, under both protocols.
program: fl_lightning
project: fl-lightning
method: grid
metric: {name: eavesdropper/accuracy, goal: minimize}
parameters:
  callbacks.quantization.bits: {values: [2, 4, 6, 8, 16]}
  federation.protocol: {values: [flop, flip]}
command:
  - ${env}
  - ${interpreter}
  - -m
  - fl_lightning
  - train
  - --config
  - quickstart
  - callbacks.imprint=null
  - ${args}
