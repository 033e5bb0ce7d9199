# Chakrabarti and Maity, Figure 1a: FLIP at 8 bits.
secure_noise: false
data: {name: cifar10}
model: {name: lenet5}
federation: {rounds: 150, clients: 50, clients_per_round: 5, protocol: flip}
client: {epochs: 3, batch_size: 128, optimizer: adam, lr: 1.0e-3}
callbacks:
  quantization: {bits: 8, beta: 1.0, zoom_out: 1.1, zoom_in: 0.9}
  eavesdropper: {client: 0, gamma: 1.0, forgetting: 0.5}
