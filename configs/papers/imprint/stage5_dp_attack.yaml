# Noor, section 5.3, stage 5: its attack against its DP.
secure_noise: false
data: {name: mnist, samples_per_client: 64}
model: {name: lenet5}
federation: {rounds: 15, clients: 5}
client: {steps: 10, batch_size: 64, optimizer: sgd, lr: 0.1}
callbacks:
  dp_sgd: {clipping: batch, clip: 10, noise_multiplier: 1.0e-6}    # the thesis calls this epsilon 8.31e6
  imprint: {bins: 256, rounds: [1], attacker: paper, persistent: true}
