# Our certified recipe for CIFAR-10: a true client-level (5, 1e-5), against those who see the global model.
# The backbone is PRETRAINED on public images and frozen; it needs the hf extra. Its features are computed once.
secure_noise: false
data: {name: cifar10, train_samples: 10000, test_samples: 3000}
model: {name: hf/facebook/dinov2-small, frozen: true, input_size: 224}
federation: {rounds: 20, clients: 100}
client: {epochs: 4, batch_size: 25, optimizer: sgd, lr: 10}
callbacks:
  # Constant noise, which did better on validation data than noise that adapts.
  adaptive_rdp: {mode: certified, target_epsilon: 5, delta: 1.0e-5, clip: 3.0, start: 1, decay: 1, gamma: 0}
