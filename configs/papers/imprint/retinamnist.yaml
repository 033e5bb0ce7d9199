# Noor, its attack on retinamnist. `strongest` reports the thesis's own attacker too, as imprint/paper/*.
secure_noise: false
data: {name: retinamnist, samples_per_client: 64}
model: {name: lenet5}
federation: {rounds: 15, clients: 5}
client: {steps: 10, batch_size: 64, optimizer: sgd, lr: 0.1}
callbacks:
  imprint: {bins: 256, rounds: [1], attacker: strongest}
