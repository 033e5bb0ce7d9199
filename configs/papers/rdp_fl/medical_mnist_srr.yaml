# SRR-FL, the paper's baseline, on Medical MNIST. Its "epsilon of 5" is for one weight in one round.
secure_noise: false
data: {name: medical_mnist, image_size: 32}
model: {name: vgg, norm: group}
federation: {rounds: 10, clients: 100}
client: {epochs: 1, batch_size: 32, optimizer: sgd, lr: 0.05}
callbacks:
  staircase: {epsilon_per_weight: 5.0, radius: 0.075, precision: 4, groups: 10, step: 30}
  shuffle: {across: clients, granularity: layer}
