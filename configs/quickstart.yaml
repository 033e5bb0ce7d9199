# Five clients learn scikit-learn's 8x8 digits. They send whole models at 8 bits, and an outsider taps client 0.
data: {name: digits}
model: {name: cnn}
federation: {rounds: 20, clients: 5, protocol: flop}
client: {epochs: 1, batch_size: 32, optimizer: sgd, lr: 0.1}
callbacks:
  quantization: {bits: 8, beta: 2.0}
  eavesdropper: {client: 0}
fabric: {threads: 1}
