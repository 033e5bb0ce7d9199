# Noor, section 5.3, stage 1: all the data, no defence, no attack.
secure_noise: false
data: {name: mnist}
model: {name: lenet5}
federation: {rounds: 15, clients: 5}
client: {steps: 10, batch_size: 64, optimizer: sgd, lr: 0.1}
