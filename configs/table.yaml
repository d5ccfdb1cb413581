# Regression from a table: a pendulum's period in seconds, computed from its length, swing and place.
name: pendulum
data: {format: csv, path: pendulum.csv, target: period, categorical: [place], validation: 0.15}
model: {name: mlp, hidden: [64, 64]}
loss: {name: mse}
optimizer: {name: adam, lr: 3e-3}
train: {epochs: 200, batch_size: 16, patience: 5}
eval: {every_epochs: 5}
