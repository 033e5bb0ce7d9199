# Our certified recipe for Medical MNIST: a true client-level (5, 1e-5), against those who see the global model.
secure_noise: false
data: {name: medical_mnist, image_size: 32}
model: {name: cnn, norm: group}
federation: {rounds: 10, clients: 100}
client: {epochs: 1, batch_size: 32, optimizer: sgd, lr: 0.05}
callbacks:
  # Constant noise; docs/results.md compares it with noise that adapts.
  adaptive_rdp: {mode: certified, target_epsilon: 5, delta: 1.0e-5, clip: 0.5, start: 1, decay: 1, gamma: 0}
