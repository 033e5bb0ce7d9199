# The thesis's grid of clip and noise (its epsilon is 8.31 over the noise) on MNIST, against the strongest attacker.
program: fl_lightning
project: fl-lightning
method: grid
metric: {name: imprint/recovered, goal: minimize}
parameters:
  callbacks.dp_sgd.clipping: {value: batch}
  callbacks.dp_sgd.clip: {values: [10, 100, 10000]}
  callbacks.dp_sgd.noise_multiplier: {values: [1.0e-12, 1.0e-9, 1.0e-6, 1.0e-3, 1.0]}
command:
  - ${env}
  - ${interpreter}
  - -m
  - fl_lightning
  - train
  - --config
  - papers/imprint/mnist
  - ${args}
