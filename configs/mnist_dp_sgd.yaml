# Five clients learn MNIST by DP-SGD: a true record-level (8, 1e-5), against the server and everyone else.
data: {name: mnist}
model: {name: cnn}
federation: {rounds: 5, clients: 5}
client: {epochs: 1, batch_size: 128, optimizer: sgd, lr: 1.0}
callbacks:
  dp_sgd: {target_epsilon: 8, delta: 1.0e-5, clip: 1.0}
