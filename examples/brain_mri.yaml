# Tumours in MRI slices, by institution; docs/segmentation.md has the data and the result.
# One of the five institutions has a single patient, who is held out, so the run warns that it is no client.
data: {name: npz, root: data/brain_mri_64.npz}
model: {name: unet}
federation: {rounds: 16, eval_every: 4, engine: sequential}
client: {batch_size: 16, optimizer: adam, lr: 0.003}
