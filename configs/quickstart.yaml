# Five clients learn scikit-learn's 8x8 digits, and send whole models at 8 bits.
# An outsider taps client 0, and a malicious server attacks the first round's sum.
data: {name: digits, samples_per_client: 64}
model: {name: cnn}
federation: {rounds: 20, clients: 5, protocol: flop}
client: {epochs: 2, batch_size: 32, optimizer: sgd, lr: 0.1}
callbacks:
  quantization: {bits: 8, beta: 2.0}
  eavesdropper: {client: 0}
  imprint: {bins: 256, rounds: [1]}
fabric: {threads: 1}
