# Medical MNIST at a client-level epsilon of 1, with 100 clients. The head has 126 weights, so little noise falls on it.
data: {name: medical_mnist, image_size: 32}
model: {name: scattering, project: 20}
federation: {rounds: 4, clients: 100, eval_every: 4}
client: {steps: 50, batch_size: 200, lr: 10}
callbacks:
  client_dp: {target_epsilon: 1, clip: 6}
