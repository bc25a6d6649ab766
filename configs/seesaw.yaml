# The seesaw attack on Krum: 11 workers, of whom 4 attack, train a small CNN on MNIST.
#   torchrun --nproc_per_node=4 -m ddp_byz.train --config configs/seesaw.yaml
gar: krum
attack: seesaw
workers: 11
byzantine: 4

dataset: mnist
partition: iid
model: cnn

optimizer: adam
lr: 0.001
batch_size: 64
epochs: 10
