# 100 clients in cohorts of 4. The server sees only cohort means, and removes the 30 attackers.
#   torchrun --nproc_per_node=4 -m ddp_byz.train --config configs/hierarchical.yaml
mode: hierarchical
attack: sign_flip
workers: 100
byzantine: 30

cohort_size: 4
detector: vae
defense: belief

dataset: mnist
partition: shards
model: mlp

optimizer: sgd
lr: 0.1
batch_size: 20
local_steps: 5
steps: 100
