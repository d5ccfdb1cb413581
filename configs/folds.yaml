# Five-fold cross-validation on the built-in data: a fold on each rank, and the rest queued.
name: folds
folds: 5
data: {format: generated}
model: {name: mlp}
optimizer: {name: adam}
train: {epochs: 3, batch_size: 64}
eval: {metrics: [top_k, precision, recall, f1, confusion_matrix], top_k: 2}
launch: {nproc_per_node: 2}
