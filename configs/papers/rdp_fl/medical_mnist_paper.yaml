# RDP-FL as published, on Medical MNIST. Its noise adapts to private data, so it has no guarantee; gamma: 0 gives one.
# The paper names neither its layers, its optimizer nor alpha, so those are ours.
secure_noise: false
data: {name: medical_mnist, image_size: 32}
model: {name: vgg, norm: group}
federation: {rounds: 10, clients: 100}
client: {epochs: 1, batch_size: 32, optimizer: sgd, lr: 0.05}
callbacks:
  shuffle: {across: clients, granularity: layer}
  adaptive_rdp: {mode: paper, clip: 1.0, alpha: 2.0, decay: 0.9, gamma: 1.0}
