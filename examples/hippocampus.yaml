# NIfTI volumes in images/ and labels/, shared out among 3 made-up sites; docs/segmentation.md has the data and the result.
data: {name: folder, root: data/hippocampus, patch_size: [32]}
model: {name: unet}
federation: {clients: 3, rounds: 20, eval_every: 20}
client: {steps: 20, batch_size: 2, optimizer: adam, lr: 0.01}
