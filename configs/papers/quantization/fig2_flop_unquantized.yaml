# Chakrabarti and Maity, Figure 2: FLOP on CIFAR-100, without quantization.
secure_noise: false
data: {name: cifar100, partition: dirichlet, alpha: 0.3}
model: {name: resnet18}
federation: {rounds: 150, clients: 1000, clients_per_round: 100, protocol: flop}
client: {epochs: 3, batch_size: 128, optimizer: sgd, lr: 0.1}
callbacks:
  eavesdropper: {client: 0, gamma: 1.0, forgetting: 0.5}
