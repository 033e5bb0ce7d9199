# CIFAR-10 at a client-level epsilon of 1, with 100 clients. The head has 170 weights, so little noise falls on it.
# The backbone is PRETRAINED on public images and frozen; it needs the hf extra. Its features are computed once.
data: {name: cifar10, train_samples: 10000, test_samples: 3000}
model: {name: hf/facebook/dinov2-small, input_size: 224, project: 16}
federation: {rounds: 16, clients: 100, eval_every: 4}
client: {steps: 50, batch_size: 100, lr: 10}
callbacks:
  client_dp: {target_epsilon: 1, clip: 2}
