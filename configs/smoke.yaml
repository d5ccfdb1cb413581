# A few seconds of training on built-in data: a check that everything works.
name: smoke
seed: 1
data: {format: generated}
model: {name: mlp}
optimizer: {name: sgd, lr: 0.05, momentum: 0.9}
train: {epochs: 3, batch_size: 64}
