# A small convnet on Fashion-MNIST. Get the data with `scripts/get-data fashion-mnist`.
name: fashion
seed: 543
data: {format: idx, path: ../data/fashion-mnist}
model: {name: convnet}
optimizer: {name: sgd, lr: 0.08, momentum: 0.9, nesterov: true, weight_decay: 1e-4}
schedule: {name: linear, warmup_epochs: 0.5}
train: {epochs: 3, batch_size: 128}
