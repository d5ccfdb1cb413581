x-a: &a {lr: 1e-3}
name: "é ${HOME:-x}"
data: {format: generated, augment: [flip], mean: 0.5}
model:
  name: mlp
  hidden: [1_000]
optimizer: {<<: *a, zero: yes}
launch: {nproc_per_node: auto, env: {A: b}, tee: "0:1", nnodes: "1:2", hosts: "a:2"}
