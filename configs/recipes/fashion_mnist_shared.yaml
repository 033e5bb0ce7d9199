# Fashion-MNIST at a record-level epsilon of 3, with 5 sites that each add a share of the noise.
# The settings are those of Tramèr and Boneh (2021), rescaled for features of unit length.
data: {name: fashion_mnist}
model: {name: scattering, input_size: 28, grid: 7}
federation: {rounds: 290, clients: 5, aggregator: fedavgm, eval_every: 50, checkpoint_every: 50}
client: {steps: 1, batch_size: 1640, lr: 10000}
callbacks:
  dp_sgd: {target_epsilon: 3, clip: 0.01, noise_at: shared}
  secure_aggregation: {}
