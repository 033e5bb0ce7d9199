# The same guarantee on CIFAR-10 without a pretrained model.
secure_noise: false
data: {name: cifar10}
model: {name: lenet5}
federation: {rounds: 20, clients: 100}
client: {epochs: 1, batch_size: 16, optimizer: sgd, lr: 0.05}
callbacks:
  # Constant noise.
  adaptive_rdp: {mode: certified, target_epsilon: 5, delta: 1.0e-5, clip: 0.5, start: 1, decay: 1, gamma: 0}
