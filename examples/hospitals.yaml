# Site folders with a table each; docs/hospital.md walks through it.
data: {name: table, root: hospitals, positive: pneumonia, sensitivity: 0.95}
model: {name: scattering}
federation: {rounds: 30, aggregator: fedavgm}
client: {steps: 1, batch_size: 100000, lr: 20}
callbacks:
  dp_sgd: {unit: patient, target_epsilon: 3, clip: 0.3}
